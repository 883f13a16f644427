#pragma once

#include "coordinator/managed_model.h"
#include "coordinator/queue_limit.h"

namespace millrace::coordinator {

// Serves an embedding or reranking model from whole copies of it. A request's passages go out in small jobs,
// so that users, and a worker's other models, can take turns.
class EmbeddingModel final : public ManagedModel, public EmbeddingService {
 public:
  using ManagedModel::ManagedModel;

  std::optional<GenerationId> submit(Embedding embedding) override;
  void cancel(GenerationId id) override { take_out(id); }
  [[nodiscard]] RequestProgress progress(GenerationId id) const override;
  [[nodiscard]] Json describe() const override;

  void reroute() override;
  void receive(const Stage& stage, wire::Message& message) override;
  [[nodiscard]] bool is_using(StageId stage) const override {
    return std::ranges::count(copies_, stage) > 0 || jobs_of(stage) > 0;
  }
  [[nodiscard]] bool has_requests() const override { return !requests_.empty(); }
  bool wants_review() override { return std::exchange(has_changed_copies_, false); }

 private:
  // An open request, with the results that have come so far.
  struct Request {
    Embedding embedding;
    double could_run_s = 0;  // The reading of held_up_s() when the request could last be served.
    std::vector<float> values;
    std::deque<std::size_t> unsent;  // The indices of the passages that have yet to be sent in a job.
    std::size_t unanswered = 0;
    int crashes = 0;  // How many times a worker has died while it ran this request.
    std::int64_t tokens = 0;
    std::int64_t tokens_done = 0;
  };
  // Some passages of one request that have been sent to a stage, and await its answer.
  struct Job {
    StageId stage = 0;
    GenerationId request = 0;
    std::vector<std::size_t> passages;
  };

  void follow_load() override;
  void refuse_overdue() override;
  void add_demand(Demand& demand) const override;

  void dispatch();
  [[nodiscard]] std::optional<GenerationId> next_request() const;
  std::optional<Request> take_out(GenerationId id);
  void end(GenerationId id, const std::string& failure);
  [[nodiscard]] int jobs_of(StageId stage) const;

  QueueLimit queue_{spec_->options.max_requests};
  std::vector<StageId> copies_;  // The stages that take new jobs. Each is a whole copy of the model.
  std::map<GenerationId, Request> requests_;
  std::map<std::uint64_t, Job> jobs_;
  std::map<std::string, std::uint64_t> last_turns_;  // By user, the number of their latest job.
  std::uint64_t last_number_ = 0;  // The latest number given out. Requests and jobs share one series.

  int wanted_copies_ = 1;
  bool has_changed_copies_ = false;
  double backlog_s_ = 0;  // How long passages have been waiting although all wanted copies serve.
  double calm_s_ = 0;     // How long no passage has been waiting.
};

}  // namespace millrace::coordinator
