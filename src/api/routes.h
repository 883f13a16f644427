#pragma once

#include "api/reply.h"
#include "api/transport.h"

namespace millrace::api {

// What each path answers.
class Routes final : public Handler {
 public:
  Routes(coordinator::Service& service, const text::TextModel& text, const Options& options,
         Transport& transport);

  void admit(const HttpHead& head) override;
  void handle(const HttpHead& head, std::string body, std::shared_ptr<void> reservation,
              const std::shared_ptr<Exchange>& exchange) override;
  [[nodiscard]] std::string describe(const HttpHead& head, const Refusal& refusal,
                                     bool in_stream) const override;
  void count_response(int status) override { metrics_.responded(status); }

 private:
  struct Pending;

  void prepare(Lane lane, const std::shared_ptr<Pending>& pending);
  [[nodiscard]] Json describe_model(const std::string& name) const;
  void begin(Pending& pending);
  void get(std::string_view path, Exchange& exchange) const;

  Metrics metrics_;
  Backend backend_;
  std::int64_t started_;
};

}  // namespace millrace::api
