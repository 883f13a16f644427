#pragma once

#include "api/batches/runner.h"
#include "api/reply.h"

namespace millrace::api {

// What each path answers.
class Routes final : public Handler {
 public:
  Routes(Models& models, const Options& options, Transport& transport);

  std::size_t admit(const HttpHead& head) override;
  void handle(const HttpHead& head, std::string body, std::shared_ptr<void> reservation,
              const std::shared_ptr<Exchange>& exchange) override;
  [[nodiscard]] std::string describe(const HttpHead& head, const Refusal& refusal,
                                     bool in_stream) const override;
  void count_response(int status) override { models_.list().front()->metrics.responded(status); }

  void tick();
  // No more work is taken, and batches stop.
  void close();
  // Takes the keys and admins of these options. If they are bad, the keys from before go on working.
  void read_keys_again(Options options);
  [[nodiscard]] Json describe_cluster(const Caller& caller, const Model* shown = nullptr) const;

 private:
  void administer(std::string_view path, const std::string& body, const std::shared_ptr<Exchange>& exchange);
  [[nodiscard]] Json describe_model(const Model& model, const std::string& name) const;
  [[nodiscard]] Json list_models() const;
  [[nodiscard]] UsageByKey usage_for(const Caller& caller) const;
  void get(const HttpHead& head, const Caller& caller, Exchange& exchange) const;

  Models& models_;
  UsageStore usage_;
  OpenRequests open_requests_{usage_};
  NextTurns next_turns_;
  Backend backend_;
  Options key_options_;  // Those that the keys were last read by.
  fs::file_time_type keys_written_;
  std::shared_ptr<const Gate> gate_;
  BatchRunner batches_;
  std::int64_t started_;
  double started_s_;
  bool closed_ = false;
};

}  // namespace millrace::api
