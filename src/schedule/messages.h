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

using RequestId = std::uint64_t;  // Chosen by the driver, and not used twice.
// Names tokens whose KV lies on one route. Ids rise from 1, and 0 means no sequence.
using SequenceId = std::uint64_t;
using BatchId = std::uint64_t;

// Consecutive tokens of one sequence, on their way through its route.
struct Pass {
  SequenceId sequence = 0;
  RequestId request = 0;
  BatchId batch = 0;
  int batch_tokens = 0;  // The tokens in the whole batch, by which a StageQueue recognises a part of a batch.
  int position = 0;  // The first token's position. A stage drops what it holds of the sequence from there on.
  int count = 0;     // The number of tokens, draft tokens included.
  std::vector<Token> tokens;  // Holds `count` tokens, or none if the request gave only a count.

  // The last stage samples each of the last 1 + `drafts` rows in turn, and stops after the first sample that
  // differs from the draft that follows its row.
  bool samples = false;
  int drafts = 0;

  // The pass's first token is a draft token too. The pass counts only if the pass before it sampled that
  // token last. Otherwise the pass is void: it is never reported, and any stage that can tell may drop it. A
  // stage can tell when it gets a later pass that is not guessed.
  bool guessed = false;
  int guesses = 0;  // How many draft tokens the MTP layer should propose to follow the pass's samples.

  // While this is above 0 and the sample is not a stop token, the last stage sends the route's first stage a
  // pass of that sample, at the next position and with one step less. Never together with drafts.
  int run_ahead = 0;

  // Set on a sequence's first pass, and remembered by its stages. If `parent` is set too, the sequence starts
  // as the first `position` tokens of that one, which has the same route. A cached sequence is opened again
  // when a request takes it over.
  bool opens = false;
  SequenceId parent = 0;
  std::shared_ptr<const Route> route;  // The scheduler sets it on every pass.

  // The snapshots that every stage must take, each just before the token at its position.
  Snapshots snapshots{};
  // The segments that every stage must save. They have no draft tokens, and none ends after this pass. In a
  // model that needs snapshots, a checkpoint ends just before one of the pass's tokens.
  std::vector<Segment> saves;
};

// A draft token, as a drafter proposes it.
struct Guess {
  Token token = 0;
  float confidence = 0;  // The probability that the drafter gave it.
};

// What a request's turn depends on.
struct Claim {
  std::uint32_t user = 0;
  int priority = 0;  // Among one user's requests, the lowest goes first.
  // The request is batch work: nobody waits for it, so it gets only what other requests leave.
  bool is_batch = false;

  bool operator==(const Claim&) const = default;
};

// Events.

struct Submit {
  RequestId request = 0;
  std::vector<Token> prompt;
  int prompt_tokens = 0;  // Used if `prompt` is empty; such a request gets no prefix cache and no drafts.
  int max_tokens = 1;
  std::vector<Token> stop_tokens;  // When one of these tokens is sampled, it is emitted and the request ends.
  bool lockstep = false;           // Each step needs the driver (a grammar's mask): no drafts or run-ahead.
  // A request shares a prefix only with requests of the same group. A request without a group does not use
  // the prefix cache.
  std::optional<std::string> cache_group = std::string();
  Claim claim;
  // An optional check that is called for each token just before the token is emitted, until it refuses one;
  // see Redraw. The check must not call the scheduler.
  std::function<bool(Token)> screen;
  int system_tokens = 0;  // Where the system prompt ends, if that is known. Other prompts may begin alike.
};

// Answers a Redraw, once the driver is ready to take part in each step.
struct Resume {
  RequestId request = 0;
};

struct Cancel {
  RequestId request = 0;  // A request that has already ended is ignored.
};

// The last stage's report of a pass. The stage reports every pass, in the order it ran them. A stale or
// impossible report is ignored.
struct PassDone {
  SequenceId sequence = 0;
  int position = 0;            // The Pass::position of the pass that is reported.
  std::vector<Token> tokens;   // The sampled tokens. Empty for a prefill chunk that does not sample.
  bool continues = false;      // The last stage has sent the next run-ahead step.
  std::vector<Guess> guesses;  // The draft tokens that the MTP layer proposed.
  double guess_s = 0;          // The seconds that the MTP layer took for each draft token.
};

// Answers a Draft action, possibly with fewer draft tokens than were asked for.
struct Drafted {
  RequestId request = 0;
  std::uint64_t order = 0;
  std::vector<Guess> guesses;
  double guess_s = 0;
};

struct SetTopology {
  Topology topology;
};

// Reports that a stage's KV, or passes on their way to or from it, may be lost. The stage's sequences start
// again.
struct StageReset {
  StageId stage = 0;
};

// A stage's speed as a multiple of what Stage::seconds says: 0.5 if it takes twice as long.
struct StageSpeed {
  StageId stage = 0;
  double speed = 1;
};

// A stage's answer to a Save. Whatever it could save is in the catalog by now.
struct Saved {
  SequenceId sequence = 0;
  StageId stage = 0;
};

// A stage's answer to a Restore.
struct Restored {
  SequenceId sequence = 0;
  StageId stage = 0;
  std::optional<int> failed_at;  // The beginning of a segment that could not be had.
};

// Says that a stage is about to be unloaded, or no longer is. It then gets no new sequence, and those that
// are worth saving are saved and move off.
struct Vacate {
  StageId stage = 0;
  bool is_vacating = true;
};

using Event = std::variant<Submit, Resume, Cancel, PassDone, Drafted, SetTopology, StageReset, StageSpeed,
                           Saved, Restored, Vacate>;

// Actions.

// Send `passes` as one message to `stage`, which is the first stage of each pass's route.
struct Dispatch {
  StageId stage = 0;
  std::vector<Pass> passes;
};

// Have the draft model propose `count` tokens to follow the request's tokens and then `guessed`. The driver
// must answer with Drafted, unless the request ends or gets another Draft first.
struct Draft {
  RequestId request = 0;
  std::uint64_t order = 0;
  std::vector<Token> guessed;
  int count = 0;
};

// Give the request's next token to its client.
struct Emit {
  RequestId request = 0;
  Token token = 0;
  int index = 0;  // The token's index in the PassDone that brought it.
};

// The request's screen refused a token. The request keeps its tokens and its turn, but waits for a Resume,
// and then goes on in lockstep.
struct Redraw {
  RequestId request = 0;
};

enum class Ending {
  kStopToken,
  kLength,        // The request has all the tokens that it asked for.
  kOutOfContext,  // The request reached the end of the topology's context before it had all its tokens.
  kCancelled,
};

// Reports that a request has ended. This action comes exactly once for every request.
struct Finish {
  RequestId request = 0;
  Ending ending = Ending::kLength;
  int cached_tokens = 0;               // The prompt tokens that were not computed.
  std::shared_ptr<const Route> route;  // The request's last route, or null if it never had one.
};

// Tell each stage of the route that still exists to free the sequence. Only void passes of the sequence are
// in flight, unless it is `abandoned`; then a stage must drop the sequence's later passes, and any pass that
// names it as parent.
struct Release {
  SequenceId sequence = 0;
  std::shared_ptr<const Route> route;
  bool abandoned = false;
};

// Tell each stage of the route to save these last segments of a sequence that has stopped. Each stage must
// answer with Saved once it has dealt with these and with those that passes brought.
struct Save {
  SequenceId sequence = 0;
  std::shared_ptr<const Route> route;
  std::vector<Segment> segments;
};

// Tell each stage of the route to make a new sequence of the request's first tokens from these segments,
// which the catalog covers. Each stage must answer with Restored, unless the sequence is released first.
struct Restore {
  SequenceId sequence = 0;
  RequestId request = 0;
  std::shared_ptr<const Route> route;
  std::vector<Segment> segments;
};

// Says that a conversation with these segments is in use, so they should be the last to be evicted. A segment
// is of use only with those before it.
struct Keep {
  std::vector<SegmentName> names;
};

using Action = std::variant<Dispatch, Draft, Emit, Redraw, Finish, Release, Save, Restore, Keep>;

}  // namespace millrace::schedule
