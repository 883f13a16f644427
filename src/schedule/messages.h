#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "schedule/topology.h"

namespace millrace::schedule {

using RequestId = std::uint64_t;   // Chosen by the driver, and not used twice.
using SequenceId = std::uint64_t;  // Tokens whose KV lies on one route. Rises from 1; 0 is none.
using BatchId = std::uint64_t;

// Consecutive tokens of one sequence, on their way through its route.
struct Pass {
  SequenceId sequence = 0;
  RequestId request = 0;
  BatchId batch = 0;
  int batch_tokens = 0;       // Of that whole batch, by which a StageQueue knows a part of one.
  int position = 0;           // Of the first token. A stage drops what it has from there on.
  int count = 0;              // Drafts included.
  std::vector<Token> tokens;  // `count` of them, or none if the request gave only a count.

  // The last stage samples each of the last 1 + `drafts` rows in turn, and stops after the first sample that
  // differs from the draft that follows its row.
  bool samples = false;
  int drafts = 0;

  // Its first token is a guess too. It counts only if that is what the pass before it sampled last. Otherwise
  // it is void: it is never reported, and any stage that can tell may drop it. A later pass that is not
  // guessed tells it so.
  bool guessed = false;
  int guesses = 0;  // Wanted from the MTP layer, for the tokens after its samples.

  // While this is above 0 and the sample is not a stop token, the last stage sends the route's first stage a
  // pass of that sample, at the next position and with one step less. Never together with drafts.
  int run_ahead = 0;

  // Set on a sequence's first pass, and remembered by its stages. If `parent` is set too, the sequence starts
  // as the first `position` tokens of that one, which has the same route. A cached sequence is opened again
  // when a request takes it over.
  bool opens = false;
  SequenceId parent = 0;
  std::shared_ptr<const Route> route;  // The scheduler sets it on every pass.

  Snapshots snapshots{};  // For every stage to take, each just before the token with that position.
};

struct Guess {
  Token token = 0;
  float confidence = 0;  // The probability that the drafter gave it.
};

// What a request's turn depends on.
struct Claim {
  std::uint32_t user = 0;
  int priority = 0;       // Among one user's requests, the lowest goes first.
  bool is_batch = false;  // Nobody is waiting for it, so it gets only what the others leave.

  bool operator==(const Claim&) const = default;
};

// Events.

struct Submit {
  RequestId request = 0;
  std::vector<Token> prompt;
  int prompt_tokens = 0;  // Used if `prompt` is empty; such a request gets no prefix cache and no drafts.
  int max_tokens = 1;
  std::vector<Token> stop_tokens;  // One of these is emitted, and then ends the request.
  bool lockstep = false;           // Each step needs the driver (a grammar's mask): no drafts or run-ahead.
  // It shares a prefix only with others of its group. Without one it has no part in the prefix cache.
  std::optional<std::string> cache_group = std::string();
  Claim claim;
  // If set, it is asked about each token just before that is emitted, until it refuses one; see Redraw. It
  // must not call the scheduler.
  std::function<bool(Token)> screen;
};

// Answers a Redraw, once the driver is ready to take part in each step.
struct Resume {
  RequestId request = 0;
};

struct Cancel {
  RequestId request = 0;  // One that has ended is ignored.
};

// The last stage reports every pass, in the order it ran them. One that is stale or impossible is ignored.
struct PassDone {
  SequenceId sequence = 0;
  int position = 0;            // The pass's own.
  std::vector<Token> tokens;   // What it sampled; none for a prompt slice that does not sample.
  bool continues = false;      // It sent the next run-ahead step.
  std::vector<Guess> guesses;  // The MTP layer's,
  double guess_s = 0;          // and what each took.
};

// Answers a Draft. It may have fewer guesses than were asked for.
struct Drafted {
  RequestId request = 0;
  std::uint64_t order = 0;
  std::vector<Guess> guesses;
  double guess_s = 0;
};

struct SetTopology {
  Topology topology;
};

// The stage's KV, or passes on their way to or from it, may be lost. Its sequences start again.
struct StageReset {
  StageId stage = 0;
};

// A stage's speed as a multiple of what Stage::seconds says: 0.5 if it takes twice as long.
struct StageSpeed {
  StageId stage = 0;
  double speed = 1;
};

using Event = std::variant<Submit, Resume, Cancel, PassDone, Drafted, SetTopology, StageReset, StageSpeed>;

// Actions.

// Send these to `stage`, the first of each one's route, as one message.
struct Dispatch {
  StageId stage = 0;
  std::vector<Pass> passes;
};

// Have the draft model guess what follows the request's tokens and then `guessed`. It must be answered,
// unless the request ends or gets another first.
struct Draft {
  RequestId request = 0;
  std::uint64_t order = 0;
  std::vector<Token> guessed;
  int count = 0;
};

struct Emit {
  RequestId request = 0;
  Token token = 0;
  int index = 0;  // In the PassDone that brought it.
};

// The request's screen refused a token. The request keeps its tokens and its turn, but waits for a Resume,
// and then goes on in lockstep.
struct Redraw {
  RequestId request = 0;
};

enum class Ending {
  kStopToken,
  kLength,        // It has all the tokens that it asked for.
  kOutOfContext,  // It has fewer, since the topology's context ends there.
  kCancelled,
};

// Comes exactly once for every request.
struct Finish {
  RequestId request = 0;
  Ending ending = Ending::kLength;
  int cached_tokens = 0;               // Of the prompt, found in the prefix cache.
  std::shared_ptr<const Route> route;  // Its last; null if it never had one.
};

// Tell each stage of the route that still exists to free the sequence. Only void passes of it are in flight,
// unless it is `abandoned`; then a stage must drop its later passes, and any pass that names it as parent.
struct Release {
  SequenceId sequence = 0;
  std::shared_ptr<const Route> route;
  bool abandoned = false;
};

using Action = std::variant<Dispatch, Draft, Emit, Redraw, Finish, Release>;

}  // namespace millrace::schedule
