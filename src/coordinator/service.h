#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/types.h"
#include "sample/params.h"

namespace millrace::coordinator {

// Limits which tokens may come next. It stays in the coordinator, so it outlives any worker.
class Constraint {
 public:
  virtual ~Constraint() = default;
  // Called first, on another thread, if the constraint starts to apply in the middle of a reply. Throws if it
  // cannot follow on from the reply so far.
  virtual void take_over() = 0;
  // Bit t % 32 of word t / 32 is set if token t is allowed. May be called more than once for a position.
  virtual std::vector<std::uint32_t> allowed() = 0;
  // Does the slow part of accept() beforehand, on another thread. accept() may never be called with this
  // token.
  virtual void prepare(Token token) = 0;
  virtual void accept(Token token) = 0;  // Throws if the constraint cannot continue after the token.
};

// Why a generation ended.
enum class Ending {
  kStopToken,
  kLength,        // The reply has reached `max_tokens`.
  kEndOfContext,  // The model's context ended first, perhaps before any token of the reply.
  kCutShort,      // The cluster lacks the memory for a request this long just now; Outcome::message says why.
  kUnavailable,   // The cluster cannot serve it; Outcome::message says why.
  kUnfollowable,  // Its constraint cannot go on; Outcome::message says why.
};

// How a generation ended.
struct Outcome {
  Ending ending = Ending::kLength;
  std::string message;
  std::vector<std::string> route;  // The workers that served it last.
};

// What decides how soon a request is served.
struct Turn {
  std::string user;       // Users get equal shares.
  int priority = 0;       // Among one user's requests, the lowest goes first.
  bool is_batch = false;  // Batch work gets only the time that other requests leave.
};

// A request for a language model to continue a prompt, with the callbacks that get the reply.
struct Generation {
  std::vector<Token> prompt;  // Not empty.
  int max_tokens = 1;
  std::vector<Token> stop_tokens;  // One of these is reported to on_token, and then ends the generation.
  sample::Params sampling;
  std::shared_ptr<Constraint> constraint;  // May be null.
  // If this is set, the constraint is not enforced at first, and this function sees each token before
  // on_token does. The first token that it refuses is sampled again, and the constraint is enforced from
  // there on. The function must not throw or call the service.
  std::function<bool(Token)> screen;

  // A generation shares cached prefixes only with others of the same cache group. Without a group, it neither
  // reads nor fills the prefix cache or the store of conversations.
  std::optional<std::string> cache_group;
  int system_tokens = 0;  // Where the system prompt and the tools end, if that is known.

  Turn turn;

  // If this is set, it gets the scores of the prompt's tokens after the first, just before the first
  // on_token. Scoring computes the whole prompt, so `cache_group` must be empty.
  std::function<void(std::vector<sample::Choice>)> on_prompt;
  // These two callbacks are never called from inside submit() or cancel(), nor after cancel(). They may
  // themselves call submit() and cancel().
  std::function<void(const sample::Choice&)> on_token;
  std::function<void(const Outcome&)> on_end;
};

using GenerationId = std::uint64_t;

// The states of a model, as /cluster names them. docs/operations.md explains each.
enum class ModelState { kWaiting, kLoading, kServing, kSleeping, kUnavailable };

// A model's state, with the reason if it cannot serve every request.
struct Health {
  ModelState state = ModelState::kWaiting;
  std::string detail;  // What is missing or under way, if anything.
  // The workers are all present and well, but could not hold the model even if it were the only one.
  bool is_too_large = false;
  // The model is served, but its usable context is shorter than its announced context.
  bool is_reduced = false;

  [[nodiscard]] bool is_ready() const { return state == ModelState::kServing; }
  // A sleeping model is loaded for the first request that it gets.
  [[nodiscard]] bool takes_requests() const { return is_ready() || state == ModelState::kSleeping; }
};

// How far an open request has got.
struct RequestProgress {
  bool is_running = false;
  std::int64_t prompt_tokens_done = 0;  // Tokens that were found in the prefix cache count too.
};

// What the API sees of one model's cluster. Every call and callback happens on the one thread that runs the
// coordinator's io_context, so neither side may block.
class ServedModel {
 public:
  virtual ~ServedModel() = default;

  // Returns the announced context, which can only grow. Until the model is first served, returns the longest
  // context that it could get.
  [[nodiscard]] virtual int context_tokens() const = 0;
  [[nodiscard]] virtual RequestProgress progress(GenerationId id) const = 0;
  [[nodiscard]] virtual Health health() const = 0;
  // The model's part of /cluster.
  [[nodiscard]] virtual Json describe() const = 0;
};

// What the API sees of a language model.
class Service : public virtual ServedModel {
 public:
  // Empty if the queue is full. While the cluster is forming or replanning, generations wait.
  virtual std::optional<GenerationId> submit(Generation generation) = 0;
  // How many of the prompt's tokens were found in the prefix cache. That is known by the first token.
  [[nodiscard]] virtual int cached_tokens(GenerationId id) const = 0;
  // Ends the generation and frees its KV on every stage. The Outcome holds only its route. An id that has
  // already ended is ignored.
  virtual Outcome cancel(GenerationId id) = 0;
  // A cluster file of the live workers, with their measured costs and links.
  [[nodiscard]] virtual std::string export_cluster() const = 0;
};

// A request for an embedding or reranking model to run some passages.
struct Embedding {
  std::vector<Passage> passages;  // Not empty.
  Turn turn;
  // Gets the passages' values one after another, or else the reason for the failure. Never called from inside
  // submit(), nor after cancel().
  std::function<void(std::vector<float> values, const std::string& failure)> on_end;
};

// What the API sees of an embedding or reranking model.
class EmbeddingService : public virtual ServedModel {
 public:
  // Empty if the queue is full.
  virtual std::optional<GenerationId> submit(Embedding embedding) = 0;
  virtual void cancel(GenerationId id) = 0;
};

}  // namespace millrace::coordinator
