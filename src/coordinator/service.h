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
  // Where it takes over in the middle of a reply, this comes first, on another thread. Throws if it cannot.
  virtual void take_over() = 0;
  // Bit t % 32 of word t / 32 is set if token t is allowed. May be called more than once for a position.
  virtual std::vector<std::uint32_t> allowed() = 0;
  // Does the slow part of accept() beforehand, on another thread. The token may then not come after all.
  virtual void prepare(Token token) = 0;
  virtual void accept(Token token) = 0;  // Throws if it cannot go on.
};

enum class Ending {
  kStopToken,
  kLength,        // It has all the tokens that it asked for.
  kEndOfContext,  // It has fewer, or even none, since the model's context ends there.
  kCutShort,      // The cluster lacks the memory for its length just now; Outcome::message says why.
  kUnavailable,   // The cluster cannot serve it; Outcome::message says why.
  kUnfollowable,  // Its constraint cannot go on; Outcome::message says why.
};

struct Outcome {
  Ending ending = Ending::kLength;
  std::string message;
  std::vector<std::string> route;  // The workers that served it last.
};

// What decides how soon a request is served.
struct Turn {
  std::string user;       // Users get equal shares.
  int priority = 0;       // Among one user's requests, the lowest goes first.
  bool is_batch = false;  // It gets only what the others leave.
};

struct Generation {
  std::vector<Token> prompt;  // Not empty.
  int max_tokens = 1;
  std::vector<Token> stop_tokens;  // One of these is reported to on_token, and then ends the generation.
  sample::Params sampling;
  std::shared_ptr<Constraint> constraint;  // May be null.
  // If set, the constraint waits, and this sees each token before on_token does. The first token that it
  // refuses is drawn again, and the constraint holds from there on. It must not throw or call the service.
  std::function<bool(Token)> screen;

  // It shares a prefix only with others of its group. Without one it has no part in the prefix cache.
  std::optional<std::string> cache_group;

  Turn turn;

  // If set, it gets the scores of the prompt's tokens after the first, just before the first on_token. That
  // needs the whole prompt to be computed, and so no cache_group.
  std::function<void(std::vector<sample::Choice>)> on_prompt;
  // Never called from inside submit() or cancel(), nor after cancel(). Both may call either.
  std::function<void(const sample::Choice&)> on_token;
  std::function<void(const Outcome&)> on_end;
};

using GenerationId = std::uint64_t;

// The states of a model, as /cluster names them. docs/coordinator.md explains each.
enum class ModelState { kWaiting, kLoading, kServing, kSleeping, kUnavailable };

struct Health {
  ModelState state = ModelState::kWaiting;
  std::string detail;         // What is missing or under way, if anything.
  bool is_too_large = false;  // The workers are all present and well, and could not hold it even alone.
  bool is_reduced = false;  // It is served, but for now only requests that are shorter than its context are.

  [[nodiscard]] bool is_ready() const { return state == ModelState::kServing; }
  // A sleeping model is loaded for the first request that it gets.
  [[nodiscard]] bool takes_requests() const { return is_ready() || state == ModelState::kSleeping; }
};

// How far an open request has got.
struct RequestProgress {
  bool is_running = false;
  std::int64_t prompt_tokens_done = 0;  // Those that were cached count too.
};

// What the API sees of one model's cluster. Every call and callback happens on the one thread that runs the
// coordinator's io_context, so neither side may block.
class ServedModel {
 public:
  virtual ~ServedModel() = default;

  // Until the model is first served this is the most that it could be. From then on it can only grow.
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
  // Frees its KV on every stage, and tells how far it got. An id that has already ended is ignored.
  virtual Outcome cancel(GenerationId id) = 0;
  // A cluster file of the live workers, with their measured costs and links.
  [[nodiscard]] virtual std::string export_cluster() const = 0;
};

struct Embedding {
  std::vector<Passage> passages;  // Not empty.
  Turn turn;
  // Gets the passages' values one after another, or else a cause. Never called from inside submit(), nor
  // after cancel().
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
