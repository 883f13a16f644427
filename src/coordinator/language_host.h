#pragma once

#include "coordinator/deployment.h"
#include "coordinator/link_review.h"
#include "coordinator/model_host.h"

namespace millrace::coordinator {

// One language model's cluster. It passes each worker's messages to the part that they concern.
class LanguageHost final : public ModelHost, public Service {
 public:
  // Throws InputError for a bad Options::forced_plan. `drafter` is null unless the scheduler is to use a
  // draft model.
  LanguageHost(Environment& environment, std::shared_ptr<const Listing> listing, Options options,
               std::shared_ptr<Drafter> drafter);

  std::optional<GenerationId> submit(Generation generation) override {
    return requests_.submit(std::move(generation));
  }
  Outcome cancel(GenerationId id) override { return requests_.cancel(id); }
  [[nodiscard]] int context_tokens() const override { return deployment_.context_tokens(); }
  [[nodiscard]] int usual_context_tokens() const override {
    return std::max(context_tokens(), requests_.longest_context());
  }
  [[nodiscard]] int cached_tokens(GenerationId id) const override { return requests_.cached_tokens(id); }
  [[nodiscard]] Health health() const override;
  [[nodiscard]] Json describe() const override;
  [[nodiscard]] std::string export_cluster() const override;

  [[nodiscard]] Roster& roster() override { return roster_; }
  [[nodiscard]] wire::WelcomeT welcome() const override;
  void handle(Member& member, wire::Message& message) override;
  void remove(MemberId id, const std::string& kind, const std::string& cause) override;
  void tick() override;

  [[nodiscard]] Deployment& deployment() { return deployment_; }
  // The tokens a second that have lately been asked of it.
  [[nodiscard]] double demand() const { return demand_; }

 private:
  void update(Member& member, wire::StatusT status);
  void link_lost(Member& member, const wire::LinkLostT& lost);
  void stage_failed(Member& member, const wire::StageFailedT& failed);
  void review_links();
  void follow_demand();

  const Environment& environment_;
  std::shared_ptr<const Listing> listing_;
  Options options_;
  Roster roster_{environment_};
  LinkReview link_review_{roster_};
  Requests requests_;
  Deployment deployment_;
  std::uint64_t ticks_ = 0;
  double demand_ = 0;
  std::uint64_t counted_tokens_ = 0;
  struct Decodes {
    double time_s = 0;
    std::uint64_t tokens = 0;  // So far.
    double predicted_per_s = 0;
  };
  std::deque<Decodes> recent_decodes_;
};

}  // namespace millrace::coordinator
