#pragma once

#include <deque>

#include "api/gate.h"
#include "api/models.h"
#include "api/usage.h"

namespace millrace::api {

// One request, however it came.
struct Call {
  std::shared_ptr<Model> model;
  coordinator::Turn turn;
  std::shared_ptr<Exchange> exchange;
  double arrived_s = 0;  // On the clock of monotonic_seconds().
};

// The requests that models are working on, for /requests. Each gets a line in the log when it ends, which
// holds none of its text, and is then added to its key's usage. Use it on the io_context's thread.
class OpenRequests {
 public:
  // How far a request has got.
  struct Status {
    bool is_running = false;
    std::int64_t prompt_tokens = 0;
    std::int64_t prompt_tokens_done = 0;
    std::int64_t cached_tokens = 0;
    std::int64_t output_tokens = 0;
  };
  struct Handlers {
    std::function<Status()> status;
    std::function<void(const Refusal&)> cancel;  // It must close the request.
  };

  explicit OpenRequests(UsageStore& usage) : usage_(usage) {}

  void open(const std::string& id, const Call& call, Handlers handlers);
  // `outcome` is a word for the log. A request counts as usage only if the model did some of it.
  void close(const std::string& id, std::string_view outcome, bool was_served);

  // A caller sees and cancels its own requests, and an admin everybody's.
  [[nodiscard]] Json describe(const Caller& caller) const;
  void cancel(const std::string& id, const Caller& caller);  // Throws Refusal if there is no such request.

  [[nodiscard]] int count(const Model& model) const;
  // Call this about once a second. It follows the prompts' progress, to tell the time that is left.
  void tick();

 private:
  struct OpenRequest {
    const Model* model = nullptr;  // The request's own Call keeps it alive.
    coordinator::Turn turn;
    double arrived_s = 0;
    Handlers handlers;
    std::deque<std::pair<double, std::int64_t>>
        recent_progress;  // Times, with the prompt tokens done by then.
  };

  UsageStore& usage_;
  std::map<std::string, OpenRequest> requests_;
};

}  // namespace millrace::api
