#include "worker/group_roles.h"

#include <algorithm>

#include "base/error.h"
#include "wire/segments.h"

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
    for (const engine::BatchEntry& entry : batch) {
      step.entries.push_back(std::make_unique<wire::StepEntryT>(
          wire::StepEntryT{.sequence = entry.sequence,
                           .position = entry.position,
                           .layer = entry.layer,
                           .tokens = {entry.token_ids.begin(), entry.token_ids.end()},
                           .activations = {entry.activations.begin(), entry.activations.end()},
                           .logit_rows = entry.logit_rows,
                           .parent = entry.parent,
                           .snapshots = {entry.snapshots.begin(), entry.snapshots.end()},
                           .checkpoints = wire::message_for(entry.checkpoints)}));
    }
    Outputs outputs;
    lead(std::move(step), [&] { outputs = engine_->run(batch, on_logits); });
    return outputs;
  }

  void copy_out(engine::SequenceId sequence, const Segment& segment) override {
    lead(step_for(sequence, segment), [&] { engine_->copy_out(sequence, segment); });
  }

  void reserve(engine::SequenceId sequence, int layer, std::span<const Token> tokens) override {
    wire::StepT step = step_for(sequence, {}, layer);
    step.segment->tokens.assign(tokens.begin(), tokens.end());
    lead(std::move(step), [&] { engine_->reserve(sequence, layer, tokens); });
  }

  // Each layer is a step of its own, since a whole checkpoint may be too large for one frame.
  void copy_in(engine::SequenceId sequence, const Segment& segment, const SegmentBytes& bytes) override {
    for (int layer = bytes.first_layer; const std::string& own : bytes.layers) {
      wire::StepT step = step_for(sequence, segment, layer);
      step.segment->bytes = {own};
      lead(std::move(step), [&] { engine_->copy_in(sequence, segment, {layer, {own}}); });
      ++layer;
    }
  }

  std::vector<engine::CopiedSegment> take_copies() override { return engine_->take_copies(); }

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
  static wire::StepT step_for(engine::SequenceId sequence, const Segment& segment, int layer = 0) {
    wire::StepT step;
    step.segment = std::make_unique<wire::StepSegmentT>();
    step.segment->sequence = sequence;
    step.segment->layer = layer;
    step.segment->segment = std::make_unique<wire::SegmentSpan>(wire::message_for(segment));
    return step;
  }

  // Tells the followers of a step, and does the leader's part of it.
  void lead(wire::StepT step, const std::function<void()>& own_part) {
    step.released = std::exchange(released_, {});
    group_->announce(std::move(step));
    try {
      own_part();
    } catch (const InputError&) {
      throw;  // Every member has refused the step, and changed nothing.
    } catch (const Error& error) {
      group_->fail(error.what());
      throw;
    }
  }

  std::shared_ptr<Group> group_;
  std::unique_ptr<Engine> engine_;
  std::vector<engine::SequenceId> released_;  // The followers are told of these with the next step.
};

void follow_segment(engine::Engine& engine, const wire::StepSegmentT& step) {
  const Segment segment = wire::segment_in(wire::value_of(step.segment));
  if (!step.tokens.empty()) return engine.reserve(step.sequence, step.layer, step.tokens);
  if (!step.bytes.empty()) return engine.copy_in(step.sequence, segment, {step.layer, step.bytes});
  engine.copy_out(step.sequence, segment);
}

}  // namespace

std::unique_ptr<engine::Engine> lead_group(std::unique_ptr<engine::Engine> engine,
                                           std::shared_ptr<Group> group) {
  return std::make_unique<LeadingEngine>(std::move(engine), std::move(group));
}

Run follow_step(const Loaded& loaded, const wire::StepT& step) {
  for (const engine::SequenceId sequence : step.released) loaded.engine->release(sequence);
  std::vector<engine::BatchEntry> batch;
  std::vector<std::vector<Segment>> checkpoints;
  Run run;
  for (const auto& entry : step.entries) {
    batch.push_back({.sequence = entry->sequence,
                     .position = entry->position,
                     .tokens = static_cast<int>(entry->tokens.size()),
                     .layer = entry->layer,
                     .token_ids = entry->tokens,
                     .activations = entry->activations,
                     .logit_rows = entry->logit_rows,
                     .parent = entry->parent,
                     .checkpoints = checkpoints.emplace_back(wire::segments_in(entry->checkpoints))});
    std::copy_n(entry->snapshots.begin(), std::min<std::size_t>(entry->snapshots.size(), kSnapshotKinds),
                batch.back().snapshots.begin());
    run.tokens += batch.back().tokens;
  }
  try {
    if (step.segment) {
      follow_segment(*loaded.engine, *step.segment);
    } else {
      loaded.engine->run(batch, {});
    }
  } catch (const InputError&) {
    return {};  // The leader's engine refuses the same step, and the leader reports why.
  }
  loaded.engine->take_copies();  // Only the leader's are whole.
  if (step.segment) return {};
  run.expected_s = loaded.expected_s(batch);
  run.waited_s = loaded.group->take_waited_s();
  return run;
}

}  // namespace millrace::worker
