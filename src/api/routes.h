#pragma once

#include <functional>

#include "api/reply.h"

namespace millrace::api {

// What each path answers.
class Routes final : public Handler {
 public:
  // Runs slow work on another thread, and then what that returns on this one, unless the server has stopped.
  using Offload = std::function<void(std::function<std::function<void()>()> work)>;

  Routes(coordinator::Service& service, const text::TextModel& text, const Options& options, Offload offload);

  void admit(const HttpHead& head) override;
  void handle(const HttpHead& head, std::string body, std::shared_ptr<void> reservation,
              const std::shared_ptr<Exchange>& exchange) override;
  void count_response(int status) override { metrics_.responded(status); }

 private:
  void complete(Endpoint endpoint, std::string body, std::shared_ptr<void> reservation,
                const std::shared_ptr<Exchange>& exchange);
  void get(std::string_view path, Exchange& exchange) const;

  Metrics metrics_;
  Backend backend_;
  Offload offload_;
  std::string model_json_;
};

}  // namespace millrace::api
