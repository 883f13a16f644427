#pragma once

#include "coordinator/requests.h"
#include "coordinator/routes.h"

namespace millrace::coordinator {

// Serves a language model. It solves the maximum flow over the model's serving stages, and gives the
// resulting routes to the scheduler.
class LanguageModel final : public ManagedModel, public Service {
 public:
  // `draft_model` is null unless the scheduler is to use one. It outlives this model.
  LanguageModel(const PoolContext& pool, ModelId id, std::shared_ptr<const ModelSpec> spec,
                DraftModel* draft_model);

  std::optional<GenerationId> submit(Generation generation) override {
    return requests_.submit(std::move(generation));
  }
  Outcome cancel(GenerationId id) override { return requests_.cancel(id); }
  [[nodiscard]] int cached_tokens(GenerationId id) const override { return requests_.cached_tokens(id); }
  [[nodiscard]] RequestProgress progress(GenerationId id) const override;
  [[nodiscard]] Json describe() const override;
  [[nodiscard]] std::string export_cluster() const override;

  void reroute() override;
  void receive(const Stage& stage, wire::Message& message) override;
  [[nodiscard]] bool is_using(StageId stage) const override;
  [[nodiscard]] bool has_requests() const override { return !requests_.is_empty() || has_deferred_lines_; }
  bool wants_review() override;

  [[nodiscard]] const DraftModel* draft_model() const { return requests_.draft_model(); }
  [[nodiscard]] const std::optional<Flow>& flow() const { return flow_; }
  [[nodiscard]] const schedule::Scheduler& scheduler() const { return requests_.scheduler(); }
  void step(schedule::Event event) { requests_.step(std::move(event)); }
  // Has the open requests' stored segments copied to where the cluster and its target now need them.
  void keep_open_conversations() { requests_.keep_open_conversations(); }
  // Whether so many requests have lately been open that more machines would help the model.
  [[nodiscard]] bool is_under_load() const;

 private:
  // The count of decoded tokens on one tick, with the rate that the scheduler then expected.
  struct RateSample {
    double time_s = 0;
    std::uint64_t decoded_tokens = 0;
    double predicted_per_s = 0;
  };

  void follow_load() override;
  void refuse_overdue() override;
  void add_demand(Demand& demand) const override;

  Requests requests_;
  std::optional<Flow> flow_;
  // Some batch work was too long for the usable context, and will be submitted again once the announced
  // context is back.
  bool has_deferred_lines_ = false;
  std::deque<RateSample> recent_rates_;

  // Averages over about a minute.
  double demand_tokens_per_s_ = 0;
  double open_requests_ = 0;
  std::uint64_t counted_tokens_ = 0;

  // When the plan was last reviewed, with the count of decoded tokens and the conditions of that time.
  double reviewed_s_ = 0;
  std::uint64_t reviewed_tokens_ = 0;
  Conditions reviewed_conditions_;
};

}  // namespace millrace::coordinator
