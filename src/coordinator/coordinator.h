#pragma once

#include "coordinator/deployment.h"
#include "coordinator/link_review.h"
#include "coordinator/reception.h"
#include "coordinator/service.h"

namespace millrace::coordinator {

// A cluster, as a Service. It passes each worker's messages to the part that they concern.
// Use it on its loop's thread only, and destroy it only once the loop has stopped.
class Coordinator final : public Service {
 public:
  // Listens at once. Throws Error if it cannot, and InputError for a bad Options::forced_plan. `drafter` is
  // null unless the scheduler is to use a draft model.
  Coordinator(wire::Loop& loop, model::ModelFile model, const wire::Key& key, Options options,
              std::unique_ptr<Drafter> drafter);

  // Where a worker on another machine would join, or one on this machine.
  [[nodiscard]] wire::Address public_address() const;
  [[nodiscard]] wire::Address local_address() const;

  std::optional<GenerationId> submit(Generation generation) override {
    return requests_.submit(std::move(generation));
  }
  Outcome cancel(GenerationId id) override { return requests_.cancel(id); }
  [[nodiscard]] int context_tokens() const override { return deployment_.context_tokens(); }
  [[nodiscard]] Health health() const override;
  [[nodiscard]] Json describe() const override;
  [[nodiscard]] std::string export_cluster() const override;

 private:
  void admit(std::unique_ptr<wire::Channel> channel, wire::JoinT join);
  void handle(Member& member, wire::Message& message);
  void update(Member& member, wire::StatusT status);
  void link_lost(Member& member, const wire::LinkLostT& lost);
  void stage_failed(Member& member, const wire::StageFailedT& failed);
  void expel(Member& member, const std::string& cause);
  void remove(MemberId id, const std::string& kind, const std::string& cause);
  void review_links();
  void tick();

  Options options_;
  Library library_;
  Roster roster_;
  LinkReview link_review_{roster_};
  Requests requests_;
  Deployment deployment_;
  Reception reception_;
  wire::Timer ticker_;
  double started_s_;
  std::uint64_t ticks_ = 0;
  struct Decodes {
    double time_s = 0;
    std::uint64_t tokens = 0;  // So far.
    double predicted_per_s = 0;
  };
  std::deque<Decodes> recent_decodes_;
};

}  // namespace millrace::coordinator
