#include "worker/idle.h"

#include "base/system.h"

namespace millrace::worker {

IdleTime::IdleTime(const Options& options) {
  if (!options.harvest) return;
  // Harvesting supports only the CPU or a single CUDA device. Any other device is given as emulated, so side
  // tasks only keep to its idle times.
  const std::string& name = options.device.name;
  const bool is_known = name == "cpu" || (name.starts_with("cuda:") && options.device.handles.size() == 1);
  stage_ =
      std::make_unique<harvest::Stage>(harvest::StageOptions{.device = is_known ? name : "emulated:" + name,
                                                             .job = "serve " + options.name,
                                                             .latency_budget_s = options.latency_budget_s});
}

void IdleTime::expect_return(double away_s) {
  if (!stage_) return;
  const double now_s = monotonic_seconds();
  while (!due_s_.empty() && due_s_.top() < now_s) due_s_.pop();
  due_s_.push(now_s + away_s);
}

void IdleTime::begin(bool has_requests) {
  if (!stage_) return;
  if (!has_requests) return stage_->begin_open_bubble();
  const double now_s = monotonic_seconds();
  while (!due_s_.empty() && due_s_.top() < now_s) due_s_.pop();
  if (due_s_.empty()) return stage_->begin_bubble("await-prompt");
  stage_->begin_timed_bubble(due_s_.top() - now_s, "await-decode");
}

void IdleTime::end() {
  if (stage_) stage_->end_bubble();
}

harvest::StageActivity IdleTime::activity() const {
  return stage_ ? stage_->activity() : harvest::StageActivity{};
}

}  // namespace millrace::worker
