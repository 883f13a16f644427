#include "worker/group_roles.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"

namespace millrace::worker {
namespace {

class LeadingEngine final : public engine::Engine {
 public:
  LeadingEngine(std::unique_ptr<Engine> engine, std::shared_ptr<GroupLinks> links)
      : links_(std::move(links)), engine_(std::move(engine)) {}

  std::vector<std::span<const float>> run(std::span<const engine::Entry> batch,
                                          const engine::LogitsHandler& on_logits) override {
    wire::StepT step;
    step.released = std::exchange(released_, {});
    for (const engine::Entry& entry : batch) {
      step.entries.push_back(std::make_unique<wire::EntryT>(
          wire::EntryT{.sequence = entry.sequence,
                       .position = entry.position,
                       .layer = entry.layer,
                       .tokens = {entry.token_ids.begin(), entry.token_ids.end()},
                       .activations = {entry.activations.begin(), entry.activations.end()},
                       .logit_rows = entry.logit_rows,
                       .parent = entry.parent,
                       .snapshots = {entry.snapshots.begin(), entry.snapshots.end()}}));
    }
    links_->announce(std::move(step));
    try {
      return engine_->run(batch, on_logits);
    } catch (const InputError&) {
      throw;  // Every member has refused the batch, and changed nothing.
    } catch (const Error& error) {
      links_->fail(error.what());
      throw;
    }
  }

  void release(engine::SequenceId sequence) override {
    engine_->release(sequence);
    released_.push_back(sequence);
  }

  [[nodiscard]] bool has_room(std::span<const engine::Entry> batch) const override {
    return engine_->has_room(batch);
  }
  [[nodiscard]] int free_blocks() const override { return engine_->free_blocks(); }
  [[nodiscard]] int row_values(int layer) const override { return engine_->row_values(layer); }
  [[nodiscard]] LayerRange layers() const override { return engine_->layers(); }
  [[nodiscard]] std::string kernels() const override { return engine_->kernels(); }

 private:
  std::shared_ptr<GroupLinks> links_;
  std::unique_ptr<Engine> engine_;
  std::vector<engine::SequenceId> released_;  // The others hear of them with the next batch.
};

}  // namespace

std::unique_ptr<engine::Engine> lead_group(std::unique_ptr<engine::Engine> engine,
                                           std::shared_ptr<GroupLinks> links) {
  return std::make_unique<LeadingEngine>(std::move(engine), std::move(links));
}

Follower::Follower(Loaded loaded, Handlers handlers)
    : loaded_(std::move(loaded)), handlers_(std::move(handlers)), thread_([this] {
        try {
          while (true) take(loaded_.group->await_step());
        } catch (const Error& error) {
          loaded_.group->fail(error.what());
          handlers_.on_broken(error.what());
        }
      }) {}

Follower::~Follower() {
  loaded_.group->fail("a member has left");
  thread_.join();
}

void Follower::take(const wire::StepT& step) {
  const double start_s = monotonic_seconds();
  for (const engine::SequenceId sequence : step.released) loaded_.engine->release(sequence);
  std::vector<engine::Entry> batch;
  Run run;
  for (const auto& entry : step.entries) {
    batch.push_back({.sequence = entry->sequence,
                     .position = entry->position,
                     .tokens = static_cast<int>(entry->tokens.size()),
                     .layer = entry->layer,
                     .token_ids = entry->tokens,
                     .activations = entry->activations,
                     .logit_rows = entry->logit_rows,
                     .parent = entry->parent});
    std::copy_n(entry->snapshots.begin(), std::min<std::size_t>(entry->snapshots.size(), kSnapshotKinds),
                batch.back().snapshots.begin());
    run.tokens += batch.back().tokens;
  }
  try {
    loaded_.engine->run(batch, {});
  } catch (const InputError&) {
    return;  // The leader refuses it too, and says why.
  }
  run.expected_s = loaded_.expected_s(batch);
  run.waited_s = loaded_.group->take_waited_s();
  handlers_.on_run(run, monotonic_seconds() - start_s);
}

}  // namespace millrace::worker
