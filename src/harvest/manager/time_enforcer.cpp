#include "harvest/manager/time_enforcer.h"

#include <fcntl.h>

#include <csignal>
#include <format>

#include "base/system.h"
#include "base/units.h"
#include "harvest/manager/processes.h"

namespace millrace::harvest {
namespace {

constexpr double kPatrolS = 0.05;
constexpr double kLeastPatrolS = 0.002;
constexpr double kLookS = 0.25;
// How long a program may run freely before it calls run(), and after that returns. Imports may take longer,
// as long as they leave the GPU alone.
constexpr double kUnmanagedS = 10;
constexpr double kStartUpS = 120;
// A paused task is restless if it uses more CPU time than this between two patrols.
constexpr double kRestlessCpuS = 0.0005;

}  // namespace

TimeEnforcer::TimeEnforcer(Board& board, int slot, const Launch& launch, pid_t root)
    : board_(board),
      index_(slot),
      slot_(board.slots[slot]),
      launch_(launch),
      root_(root),
      managed_s_(monotonic_seconds()),
      credited_cpu_s_(tree_cpu_seconds(descendants(getpid()))) {}

TimeEnforcer::Verdict TimeEnforcer::patrol(double now_s) {
  if (needs_gate(now_s)) return gate(now_s);
  if (slot_.gated) stand_down();
  const Work work = slot_.work.load();
  return work.number != 0 ? watch_work(work, now_s) : watch_rest(now_s);
}

bool TimeEnforcer::needs_gate(double now_s) {
  const Phase phase = slot_.phase;
  if (slot_.imperative || slot_.too_slow || (phase > Phase::kRunning && phase < Phase::kFinished))
    return true;
  if (phase != Phase::kStarting && phase != Phase::kFinished) managed_s_ = now_s;
  if (now_s - managed_s_ < kUnmanagedS) return false;
  return phase == Phase::kFinished || now_s - managed_s_ > kStartUpS || uses_gpu(now_s);
}

bool TimeEnforcer::uses_gpu(double now_s) {
  if (board_.info.kind == DeviceKind::kCuda && !uses_gpu_ && now_s >= next_gpu_look_s_) {
    next_gpu_look_s_ = now_s + kLookS;
    uses_gpu_ = !gpu_users(descendants(getpid())).empty();
  }
  return uses_gpu_;
}

TimeEnforcer::Verdict TimeEnforcer::gate(double now_s) {
  slot_.gated = true;
  // The task is frozen first, since counting its work takes time that the stage should not wait for.
  if (!board_.bubble.load().open) freeze();
  account_turn(now_s);
  const std::optional<int> next = board_.next_in_turn(now_s);
  int nobody = 0;
  Verdict verdict = on_next_edge(now_s);
  if (next == index_ && (turn_s_ || board_.turn.compare_exchange_strong(nobody, -index_ - 1))) {
    thaw();
    verdict.offence = offence_of(slot_.work.load(), now_s);
    const Bubble bubble = board_.bubble.load();
    turn_s_ = now_s;
    turn_clock_s_ = bubble.clock_s(now_s);
    board_.unmetered_bubble = bubble.number;
    const double drain_s = board_.gated_need().step_s;
    if (const Offer offer = board_.offer(now_s).value_or(Offer{});
        !offer.open_ended && !harmless(board_.terms(), drain_s)) {
      verdict.until_s =
          std::min(verdict.until_s, now_s + offer.remaining_s + board_.info.latency_budget_s - drain_s);
    }
    return verdict;
  }
  freeze();
  if (turn_s_) {
    turn_s_.reset();
    board_.release_turn_of(index_);
    if (next) board_.wake(turn_of(*next));
  }
  return verdict;
}

void TimeEnforcer::account_turn(double now_s) {
  if (!turn_s_) return;
  const double clock_s = board_.bubble.load().clock_s(now_s);
  const double inside_s = std::max(0.0, clock_s - turn_clock_s_);
  double worked_s = board_.info.kind == DeviceKind::kCuda && !uses_gpu(now_s) ? 0 : inside_s;
  if (board_.info.kind == DeviceKind::kCpu) {
    const double cpu_s = tree_cpu_seconds(descendants(getpid()));
    worked_s = std::clamp(cpu_s - std::exchange(credited_cpu_s_, cpu_s), 0.0, inside_s);
  }
  board_.record_work(slot_, *turn_s_, *turn_s_ + worked_s, worked_s);
  turn_s_ = now_s;
  turn_clock_s_ = clock_s;
}

void TimeEnforcer::stand_down() {
  account_turn(monotonic_seconds());
  slot_.gated = false;
  if (!turn_s_) return;
  turn_s_.reset();
  board_.release_turn_of(index_);
  board_.wake(~0U);
}

TimeEnforcer::Verdict TimeEnforcer::watch_work(const Work& work, double now_s) {
  const Bubble bubble = board_.bubble.load();
  const double inside_s = bubble.clock_s(now_s) - work.start_clock_s;
  if (slot_.confined != work.number) {
    thaw();
    const double outside_s = now_s - work.start_s - inside_s;
    if (outside_s < launch_.grace_s) {
      // A leaky task is frozen as soon as both the bubble and the step are over.
      if (leaky_) return bubble.open ? on_next_edge(now_s) : Verdict{.until_s = now_s + kLeastPatrolS};

      return {.until_s = now_s + std::clamp(launch_.grace_s - outside_s, kLeastPatrolS, kPatrolS)};
    }
    slot_.confined = work.number;
    board_.overrun_s += outside_s;
    ++board_.overruns;
  }
  if (!board_.offer(now_s)) {
    freeze_in_mid_work();
    return on_next_edge(now_s);
  }
  thaw();
  Verdict verdict = on_next_edge(now_s);
  verdict.offence = offence_of(work, now_s);
  return verdict;
}

// Says why the work is past --step-limit, or nothing if it is not. The task must be thawed, since only then
// is its frozen time up to date.
std::string TimeEnforcer::offence_of(const Work& work, double now_s) const {
  const double limit_s = launch_.task.spec.step_limit_s;
  const double awake_s = now_s - work.start_s - (slot_.frozen_s - work.start_frozen_s);
  if (work.number == 0 || awake_s <= limit_s || board_.bubble.load().open_ended) return {};
  const Descriptor schedstat(
      open(std::format("/proc/{}/schedstat", slot_.pid.load()).c_str(), O_RDONLY | O_CLOEXEC));
  if (awake_s - std::max(0.0, queued_seconds(schedstat) - work.start_queued_s) <= limit_s) return {};
  return std::format("its {} kept outstaying bubbles, and was not over after {} (--step-limit)",
                     slot_.phase == Phase::kCreated ? "init" : "step", format_seconds(limit_s));
}

TimeEnforcer::Verdict TimeEnforcer::watch_rest(double now_s) {
  const Phase phase = slot_.phase;
  const bool taking_turns = phase >= Phase::kCreated && phase <= Phase::kRunning;
  if (taking_turns && !leaky_) look_for_leaks(now_s);
  const bool confined = taking_turns && leaky_;
  if (confined && !board_.offer(now_s)) {
    freeze();
  } else {
    thaw();
  }
  return confined ? on_next_edge(now_s)
                  : Verdict{.until_s = now_s + std::clamp(launch_.grace_s, kLeastPatrolS, kPatrolS)};
}

void TimeEnforcer::look_for_leaks(double now_s) {
  const double cpu_s = cpu_seconds(slot_.pid);
  if (slot_.worked_s == rest_worked_s_ && cpu_s - rest_cpu_s_ > kRestlessCpuS) leaky_ = ++restless_ >= 3;
  rest_cpu_s_ = cpu_s;
  rest_worked_s_ = slot_.worked_s;
  if (now_s < next_look_s_) return;
  next_look_s_ = now_s + kLookS;
  leaky_ = leaky_ || descendants(getpid()).size() > 1;
}

TimeEnforcer::Verdict TimeEnforcer::on_next_edge(double now_s) const {
  return {.wake_on = kBubbleBegan | kBubbleEnded | turn_of(index_), .until_s = now_s + kPatrolS};
}

void TimeEnforcer::freeze_in_mid_work() {
  if (!frozen_since_s_) board_.unmetered_bubble = board_.bubble.load().number;
  freeze();
}

void TimeEnforcer::freeze() {
  if (frozen_since_s_) return;
  kill(-root_, SIGSTOP);
  frozen_since_s_ = monotonic_seconds();
  // Some descendants may have left the process group, and may fork again before they stop.
  for (std::size_t known = 0, rounds = 0; rounds++ < 8; known = frozen_.size()) {
    for (const pid_t process : descendants(getpid())) {
      if (getpgid(process) == root_ || std::ranges::count(frozen_, process) > 0) continue;
      kill(process, SIGSTOP);
      frozen_.push_back(process);
    }
    if (frozen_.size() == known) break;
  }
}

void TimeEnforcer::thaw() {
  if (!frozen_since_s_) return;
  slot_.frozen_s += monotonic_seconds() - *frozen_since_s_;
  frozen_since_s_.reset();
  kill(-root_, SIGCONT);
  for (const pid_t process : frozen_) kill(process, SIGCONT);
  frozen_.clear();
}

}  // namespace millrace::harvest
