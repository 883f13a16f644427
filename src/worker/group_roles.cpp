#include "worker/group_roles.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::worker {
namespace {

// The engine of a group's leader, which has the followers repeat its batches and releases.
class LeadingEngine final : public engine::Engine {
 public:
  LeadingEngine(std::unique_ptr<Engine> engine, std::shared_ptr<Group> group)
      : group_(std::move(group)), engine_(std::move(engine)) {}

  std::vector<std::span<const float>> run(std::span<const engine::BatchEntry> batch,
                                          const engine::LogitsHandler& on_logits) override {
    wire::StepT step;
    step.released = std::exchange(released_, {});
    for (const engine::BatchEntry& entry : batch) {
      step.entries.push_back(std::make_unique<wire::StepEntryT>(
          wire::StepEntryT{.sequence = entry.sequence,
                           .position = entry.position,
                           .layer = entry.layer,
                           .tokens = {entry.token_ids.begin(), entry.token_ids.end()},
                           .activations = {entry.activations.begin(), entry.activations.end()},
                           .logit_rows = entry.logit_rows,
                           .parent = entry.parent,
                           .snapshots = {entry.snapshots.begin(), entry.snapshots.end()}}));
    }
    group_->announce(std::move(step));
    try {
      return engine_->run(batch, on_logits);
    } catch (const InputError&) {
      throw;  // Every member has refused the batch, and changed nothing.
    } catch (const Error& error) {
      group_->fail(error.what());
      throw;
    }
  }

  void release(engine::SequenceId sequence) override {
    engine_->release(sequence);
    released_.push_back(sequence);
  }

  [[nodiscard]] bool has_room(std::span<const engine::BatchEntry> batch) const override {
    return engine_->has_room(batch);
  }
  [[nodiscard]] int free_blocks() const override { return engine_->free_blocks(); }
  [[nodiscard]] int row_values(int layer) const override { return engine_->row_values(layer); }
  [[nodiscard]] LayerRange layers() const override { return engine_->layers(); }
  [[nodiscard]] std::string kernels() const override { return engine_->kernels(); }

 private:
  std::shared_ptr<Group> group_;
  std::unique_ptr<Engine> engine_;
  std::vector<engine::SequenceId> released_;  // The followers are told of these with the next batch.
};

}  // namespace

std::unique_ptr<engine::Engine> lead_group(std::unique_ptr<engine::Engine> engine,
                                           std::shared_ptr<Group> group) {
  return std::make_unique<LeadingEngine>(std::move(engine), std::move(group));
}

Run follow_step(const Loaded& loaded, const wire::StepT& step) {
  for (const engine::SequenceId sequence : step.released) loaded.engine->release(sequence);
  std::vector<engine::BatchEntry> batch;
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
    loaded.engine->run(batch, {});
  } catch (const InputError&) {
    return {};  // The leader's engine refuses the same batch, and the leader reports why.
  }
  run.expected_s = loaded.expected_s(batch);
  run.waited_s = loaded.group->take_waited_s();
  return run;
}

}  // namespace millrace::worker
