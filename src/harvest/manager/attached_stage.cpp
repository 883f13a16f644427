#include "harvest/manager/attached_stage.h"

#include <csignal>
#include <format>

#include "base/system.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {
namespace {

constexpr double kSampleWindowS = 2;

}  // namespace

AttachedStage::AttachedStage(Descriptor board_file, pid_t process, double default_budget)
    : board_(std::move(board_file)),
      info_(board_->info),
      process_(process),
      budget_((info_.slowdown_budget > 0 ? info_.slowdown_budget : default_budget) /
              std::max(info_.stage_count, 1)),
      governor_(budget_),
      ledger_(board_->ledger.load()),
      attached_s_(monotonic_seconds()),
      queued_s_(process_queued_seconds(process)) {}

std::string AttachedStage::name() const {
  return std::format("{} stage {} ({})", info_.job.str(), info_.index, info_.device.str());
}

void AttachedStage::end() {
  govern(monotonic_seconds());
  ended_ = true;
}

bool AttachedStage::process_exists() const { return process_ == 0 || kill(process_, 0) == 0; }

void AttachedStage::govern(double now_s) {
  if (ended_) return;
  const double elapsed_s = now_s - std::exchange(governed_s_, now_s);
  const double overrun_s = board_->overrun_s;
  double delay_s = overrun_s - std::exchange(ledger_.charged_overrun_s, overrun_s);
  if (!(delay_s > 0)) delay_s = 0;
  if (delay_s > 0 && info_.kind == DeviceKind::kCpu && process_ != 0) {
    // An overrun delays a CPU stage only while the stage is waiting for a core.
    const double queued_s = process_queued_seconds(process_);
    delay_s = std::clamp(queued_s - std::exchange(queued_s_, queued_s), 0.0, delay_s);
  }
  if (governor_.holding()) ledger_.held_s += elapsed_s;
  governor_.update(elapsed_s, delay_s);
  board_->caution = governor_.caution();
  if (board_->held.exchange(governor_.holding()) != governor_.holding()) board_->wake(kOrders);

  ledger_.delay_s += delay_s;
  window_delay_s_ += delay_s;
  window_s_ += elapsed_s;
  if (window_s_ >= kSampleWindowS) {
    ledger_.delay_share.add(window_delay_s_ / window_s_);
    window_s_ = window_delay_s_ = 0;
  }
  board_->ledger.store(ledger_);
}

void AttachedStage::note_free_memory(double bytes) {
  const Bubble bubble = board_->bubble.load();
  if (bubble.open && bubble.label < kLabels) board_->labels[bubble.label].free_bytes = bytes;
}

std::span<const Label> AttachedStage::labels() const {
  return std::span(board_->labels).first(std::clamp(board_->label_count.load(), 0, kLabels));
}

Site AttachedStage::site() const {
  Site site{.index = info_.index,
            .gpu = info_.kind == DeviceKind::kCuda ? info_.device_id.str() : "",
            .terms = board_->terms()};
  const double age_s = std::max(governed_s_ - info_.created_s, 1e-3);
  bool repeated = false;
  for (const Label& label : labels()) {
    const auto count = static_cast<double>(label.count);
    repeated = repeated || count > 1 || label.open_ended;
    if (label.recurring && (count > 0 || label.open_ended)) {
      site.bubbles.push_back({label.expected_s, std::max(count, 1.0) / age_s, label.open_ended});
    }
  }
  // Until a label has come twice, neither the longest bubble nor the trainer's peak memory has been seen.
  if (!repeated) site.bubbles.clear();
  if (!repeated && info_.kind == DeviceKind::kCuda) site.closed = "its first step is still being measured";
  if (board_->suspended) site.closed = "it is suspended";
  return site;
}

StageRecord AttachedStage::record() const {
  const StepTimes steps = board_->step_times.load();
  StageRecord record{.id = info_.id.str(),
                     .job = info_.job.str(),
                     .device = info_.device.str(),
                     .index = info_.index,
                     .attached = !ended_,
                     .start_s = info_.created_s,
                     .seconds = governed_s_ - info_.created_s,
                     .bubble_s = board_->bubble.load().clock_s(governed_s_),
                     .harvested_s = board_->harvested_s,
                     .budget = budget_,
                     .delay_s = ledger_.delay_s,
                     .held_s = ledger_.held_s,
                     .overruns = board_->overruns,
                     .delay_share = ledger_.delay_share,
                     .steps_alone = steps.alone,
                     .steps_harvested = steps.harvested};
  for (const Label& label : labels()) {
    record.labels.push_back(
        {label.name.str(), label.count, label.total_s, label.expected_s, label.free_bytes});
  }
  std::vector<Span> bubbles = board_->past_bubbles.recent();
  if (const Bubble now = board_->bubble.load(); now.open) {
    bubbles.push_back({now.start_s, std::max(now.start_s, governed_s_), now.label});
    if (now.label < record.labels.size())
      record.labels[now.label].total_s += bubbles.back().end_s - now.start_s;
  }
  for (const Span& span : bubbles) {
    if (span.owner < 0 || span.owner >= std::ssize(record.labels)) continue;
    record.bubbles.push_back({span.start_s, span.end_s, record.labels[span.owner].name});
  }
  std::vector<Span> work = board_->past_work.recent();
  if (const Span last = board_->current_work.load(); last.end_s > 0) work.push_back(last);
  for (const Span& span : work) record.work.push_back({span.start_s, span.end_s, std::to_string(span.owner)});
  return record;
}

}  // namespace millrace::harvest
