#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "sample/params.h"

namespace millrace::coordinator {

// Limits which tokens may come next. It stays in the coordinator, so it outlives any worker.
class Constraint {
 public:
  virtual ~Constraint() = default;
  // Bit t % 32 of word t / 32 is set if token t is allowed. May be called more than once for a position.
  virtual std::vector<std::uint32_t> allowed() = 0;
  virtual void accept(Token token) = 0;
};

enum class Ending {
  kStopToken,
  kLength,
  kUnavailable,  // The cluster cannot serve it; Outcome::message says why.
};

struct Outcome {
  Ending ending = Ending::kLength;
  std::string message;
  int cached_tokens = 0;           // Of the prompt, found in the prefix cache.
  std::vector<std::string> route;  // The workers that served it last.
};

struct Generation {
  std::vector<Token> prompt;  // Not empty; with max_tokens it fits Service::context_tokens().
  int max_tokens = 1;
  std::vector<Token> stop_tokens;  // One of these is reported to on_token, and then ends the generation.
  sample::Params sampling;
  std::shared_ptr<Constraint> constraint;  // May be null.

  // Never called from inside submit() or cancel(), nor after cancel(). Both may call either.
  std::function<void(const sample::Choice&)> on_token;
  std::function<void(const Outcome&)> on_end;
};

using GenerationId = std::uint64_t;

struct Health {
  bool ready = false;  // A live route covers every layer.
  std::string detail;  // Otherwise, why not.
};

// What the API sees of a cluster. Every call and callback happens on the one thread that runs the
// coordinator's io_context, so neither side may block.
class Service {
 public:
  virtual ~Service() = default;

  // Empty if the queue is full. While the cluster is forming or replanning, generations wait.
  virtual std::optional<GenerationId> submit(Generation generation) = 0;
  // Frees its KV on every stage. An id that has already ended is ignored.
  virtual void cancel(GenerationId id) = 0;
  // The workers that a running generation passes through now.
  [[nodiscard]] virtual std::vector<std::string> route(GenerationId id) const = 0;

  [[nodiscard]] virtual int context_tokens() const = 0;
  [[nodiscard]] virtual Health health() const = 0;
  // The body of /cluster.
  [[nodiscard]] virtual Json describe() const = 0;
  // A cluster file of the live workers, with their measured costs and links.
  [[nodiscard]] virtual std::string export_cluster() const = 0;
};

}  // namespace millrace::coordinator
