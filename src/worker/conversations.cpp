#include "worker/conversations.h"

#include "base/error.h"
#include "wire/segments.h"

namespace millrace::worker {
namespace {

constexpr int kSegmentsAtOnce = 16;
constexpr std::size_t kMostWaitingBytes = 256'000'000;

std::int64_t bytes_in(const Saves& saves) {
  std::size_t bytes = 0;
  for (const engine::CopiedSegment& segment : saves.segments) bytes += segment.bytes.size();
  return static_cast<std::int64_t>(bytes);
}

}  // namespace

Conversations::Conversations(Platform& platform, Reply reply)
    : platform_(platform),
      reply_(std::move(reply)),
      store_(platform.executor(), kFirstStoreLane, platform.open_store(), backlog_bytes_,
             [this](wire::StoredT report) { reply_(wire::encode(std::move(report))); }),
      exchange_(platform.executor(), store_, std::bind_front(&Platform::connect, &platform)) {
  const auto on_saves = [this](StageId stage, Saves saves) {
    backlog_bytes_ += bytes_in(saves);
    platform_.executor().post([this, stage, held = std::make_shared<Saves>(std::move(saves))] {
      backlog_bytes_ -= bytes_in(*held);
      take(stage, std::move(*held));
    });
  };
  platform_.compute([this, on_saves](RunQueue& queue) { queue.save_with(on_saves, &backlog_bytes_); });
}

void Conversations::take(StageId stage, Saves saves) {
  for (auto& [name, bytes] : saves.segments) store_.put(name, std::move(bytes), stage);
  store_.report_changes();
  for (const engine::SequenceId sequence : saves.finished)
    reply_(wire::encode(wire::SavedT{.stage = stage, .sequence = sequence}));
}

void Conversations::begin_session() {
  restores_.clear();
  copier_.cancel();
  store_.report_all();
}

void Conversations::tick() {
  store_.tick();
  copier_.tick();
}

void Conversations::handle(wire::Message& message) {
  if (wire::RestoreT* order = message.AsRestore()) return restore(std::move(*order));
  if (wire::CopyT* order = message.AsCopy()) return copier_.add(std::move(*order));
  if (const wire::KeepT* keep = message.AsKeep()) return store_.keep(keep->names);
  if (wire::SaveT* save = message.AsSave())
    return platform_.compute([save = std::move(*save)](RunQueue& queue) { queue.receive(save); });
  copier_.cancel();
  store_.clear();
}

void Conversations::restore(wire::RestoreT order) {
  if (order.wanted.empty()) throw Error("the coordinator asked to restore nothing");
  const SequenceKey key{order.stage, order.sequence};
  // If this fails, so does the first segment.
  platform_.compute(
      [key, layer = order.wanted[0]->begin_layer, tokens = std::move(order.tokens)](RunQueue& queue) {
        queue.restore(key.first, [&](StageRunner& runner) { runner.reserve(key.second, layer, tokens); });
      });
  restores_[key] = {std::move(order.wanted)};
  go_on(key);
}

void Conversations::go_on(SequenceKey key) {
  Restoring& restoring = restores_.at(key);
  if (restoring.done == restoring.wanted.size()) return end(key);
  while (restoring.begun < restoring.wanted.size() && restoring.gathering < kSegmentsAtOnce &&
         restoring.waiting_bytes < kMostWaitingBytes) {
    const wire::WantedT& wanted = *restoring.wanted[restoring.begun++];
    ++restoring.gathering;
    const Segment segment = wire::segment_in(wire::value_of(wanted.segment));
    exchange_.gather(wanted, [this, key, segment](SegmentBytes bytes, bool is_fetched) {
      if (!restores_.contains(key)) return;
      if (bytes.layers.empty()) return end(key, segment.begin);
      if (is_fetched) store_.put(segment.name, bytes, key.first);
      copy_in(key, segment, std::move(bytes));
    });
  }
}

void Conversations::copy_in(SequenceKey key, const Segment& segment, SegmentBytes bytes) {
  const std::size_t size = bytes.size();
  --restores_.at(key).gathering;
  restores_.at(key).waiting_bytes += size;
  const auto on_copied = [this, key, size, begin = segment.begin](bool is_done) {
    if (!restores_.contains(key)) return;
    if (!is_done) return end(key, begin);
    ++restores_.at(key).done;
    restores_.at(key).waiting_bytes -= size;
    go_on(key);
  };
  platform_.compute([this, key, segment, on_copied,
                     held = std::make_shared<SegmentBytes>(std::move(bytes))](RunQueue& queue) {
    const bool is_done =
        queue.restore(key.first, [&](StageRunner& runner) { runner.copy_in(key.second, segment, *held); });
    *held = {};
    platform_.executor().post(std::bind_front(on_copied, is_done));
  });
  go_on(key);
}

void Conversations::end(SequenceKey key, int failed_at) {
  restores_.erase(key);
  store_.report_changes();
  reply_(wire::encode(wire::RestoredT{.stage = key.first, .sequence = key.second, .failed_at = failed_at}));
}

}  // namespace millrace::worker
