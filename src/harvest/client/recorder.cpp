#include "harvest/client/recorder.h"

#include "base/system.h"

namespace millrace::harvest {

namespace {

constexpr double kShortestUsefulS = 100e-6;  // A task takes about this long to wake.
constexpr double kStreamMarkS = 25e-6;  // The time that a stream is taken to stand still for a host function.

}  // namespace

Recorder::Recorder(const StageInfo& info) : kind_(info.kind), latency_budget_s_(info.latency_budget_s) {
  board_->info = info;
  labels_.reserve(kLabels);
  // Two kinds of stage get no relay: a CUDA stage may spin while it waits, and the tasks of a one-core stage
  // are on its own core.
  const bool one_core = kind_ == DeviceKind::kCpu && CPU_COUNT(&info.cores) == 1;
  if (kind_ != DeviceKind::kCuda && !one_core) relay_.emplace(*board_);
}

int Recorder::label(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  const int count = static_cast<int>(labels_.size());
  // Labels recur in the order in which they first came, so the search nearly always ends at once.
  for (int offset = 1; offset <= count; ++offset) {
    const int at = (last_label_ + offset) % count;
    if (labels_[at].name == name) return last_label_ = at;
  }
  if (count == kLabels) return kLabels - 1;
  labels_.push_back({.name = std::string(count == kLabels - 1 ? "other" : name),
                     .forecast = BubbleForecast(kind_ == DeviceKind::kCpu)});
  board_->labels[count].name.assign(labels_.back().name);
  board_->label_count = count + 1;
  return last_label_ = count;
}

void Recorder::apply(const Mark& mark) {
  const std::scoped_lock lock(mutex_);
  const double now_s = monotonic_seconds();
  if (mark.in_stream) board_->overrun_s += kStreamMarkS;
  if (bubble_.open) end(now_s);
  if (mark.kind == Mark::Kind::kStepEnd) {
    end_step(now_s);
  } else if (mark.kind != Mark::Kind::kEnd) {
    begin(mark, now_s);
  }
}

void Recorder::begin(const Mark& mark, double now_s) {
  if (bubble_.number > 0 && kind_ != DeviceKind::kCpu) charge_stretch(bubble_, now_s - bubble_end_s_);
  const double asked = board_->caution;
  const double caution = asked >= 0 && asked <= 1 ? asked : 1;
  const double length_s = mark.kind == Mark::Kind::kTimed ? mark.length_s * (1 - 0.25 * caution)
                                                          : labels_[mark.label].forecast.expected_s(caution);
  meters_transfer_ = mark.in_stream && mark.kind == Mark::Kind::kLearned;
  const bool withheld = meters_transfer_ && labels_[mark.label].transfer.wants_control();
  is_offered_ = meters_transfer_ && !withheld && !board_->held && !board_->suspended &&
                std::ranges::any_of(board_->slots, &Slot::is_resident);
  bubble_ = {.number = bubble_.number + 1,
             .start_s = now_s,
             .deadline_s = now_s + length_s,
             .closed_total_s = bubble_.closed_total_s,
             .label = static_cast<std::uint32_t>(mark.label),
             .open = true,
             .open_ended = mark.kind == Mark::Kind::kOpenEnded,
             .withheld = withheld};
  board_->labels[mark.label].open_ended.store(bubble_.open_ended, std::memory_order_relaxed);
  board_->labels[mark.label].recurring.store(true, std::memory_order_relaxed);
  board_->bubble.store(bubble_);
  if (!bubble_.open_ended && length_s > 0 && length_s + latency_budget_s_ < kShortestUsefulS) return;
  if (relay_) {
    relay_->announce_bubble();
  } else {
    board_->wake(kBubbleBegan);
  }
}

void Recorder::end(double now_s) {
  const double length_s = now_s - bubble_.start_s;
  bubble_.open = false;
  bubble_.closed_total_s += length_s;
  bubble_end_s_ = now_s;
  board_->bubble.store(bubble_);
  board_->wake(kBubbleEnded);

  Learned& learned = labels_[bubble_.label];
  if (meters_transfer_) charge(learned.transfer.observe(length_s, is_offered_));
  if (bubble_.label != kLabels - 1) learned.forecast.observe(length_s);
  const double expected_s = learned.forecast.expected_s();
  learned.expected_s = bubble_.open_ended ? 0 : expected_s;
  learned.last_number = bubble_.number;
  Label& shown = board_->labels[bubble_.label];
  shown.expected_s = expected_s;
  shown.total_s += length_s;
  ++shown.count;
  board_->past_bubbles.store({bubble_.start_s, now_s, bubble_.label});
  publish_longest();
}

void Recorder::end_step(double now_s) {
  const double harvested_s = board_->harvested_s;
  if (step_start_s_ > 0) {
    (harvested_s > step_start_harvested_s_ ? step_times_.harvested : step_times_.alone)
        .add(now_s - step_start_s_);
    board_->step_times.store(step_times_);
  }
  step_start_s_ = now_s;
  step_start_harvested_s_ = harvested_s;
}

void Recorder::charge_stretch(const Bubble& last, double busy_s) {
  const bool disturbed = board_->unmetered_bubble == last.number;
  const double delay_s = labels_[last.label].stretch.observe(busy_s, disturbed);
  charge(delay_s);
  // The drain time decays with every bubble, or one wild reading could keep gated tasks out for good.
  drain_s_ = std::min(drain_s_ * 0.998 + delay_s, board_->longest_s.load());
  board_->drain_s = drain_s_;
}

void Recorder::charge(double delay_s) {
  if (delay_s <= 0) return;
  board_->overrun_s += delay_s;
  ++board_->overruns;
}

void Recorder::publish_longest() {
  const std::uint64_t stale_after = 2 * labels_.size() + 8;
  double longest_s = 0;
  for (std::size_t at = 0; at < labels_.size(); ++at) {
    const std::uint64_t age = bubble_.number - labels_[at].last_number;
    if (age < stale_after) longest_s = std::max(longest_s, labels_[at].expected_s);
    // An open-ended bubble may stay away for as long as requests keep coming.
    if (age == stale_after && !board_->labels[at].open_ended) board_->labels[at].recurring = false;
  }
  board_->longest_s = longest_s;
}

}  // namespace millrace::harvest
