#include "harvest/manager/keeper.h"

#include <poll.h>
#include <sys/wait.h>

#include <csignal>
#include <future>
#include <list>

#include "base/log.h"
#include "base/system.h"
#include "harvest/client/cuda.h"
#include "harvest/client/link.h"
#include "harvest/manager/mps.h"
#include "harvest/manager/processes.h"
#include "harvest/manager/time_enforcer.h"

namespace millrace::harvest {
namespace {

constexpr double kDrainS = 0.5;
constexpr double kSaveUnderSuspendS =
    // The time allowed for a save while the trainer waits in suspend(). What is left of the save is done
    // later.
    0.5;
// The longest gap expected between the signals that end the processes of one job.
constexpr double kSignalsApartS = 0.3;
constexpr double kGlanceS = 0.05;
constexpr int kParkedPollMs = 100;

volatile std::sig_atomic_t told_to_leave = 0;

void watch_signals() {
  // SA_RESTART is left out, so that each of these signals cuts a wait short.
  struct sigaction action{};
  action.sa_handler = [](int number) { told_to_leave = told_to_leave != 0 || number != SIGCHLD; };
  action.sa_flags = SA_NOCLDSTOP;
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGCHLD}) sigaction(number, &action, nullptr);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

// A slot that the keeper holds.
struct Held {
  explicit Held(Descriptor file) : board(std::move(file)) {}
  Held(const Held&) = delete;
  ~Held() {
    if (index < 0) return;
    board->release_turn_of(index);
    slot().phase = Phase::kGone;
    board->wake(~0U);
  }

  [[nodiscard]] Slot& slot() const { return board->slots[index]; }

  SharedBoard board;
  int index = -1;
};

class Keeper {
 public:
  Keeper(const Launch& launch, const Descriptor& listener) : launch_(launch), listener_(listener) {}

  Outcome run() {
    while (await_slot() && supervise() && park()) continue;
    if (root_ == 0)
      return {.result = order_ == Order::kCancel ? "cancelled" : "unstarted", .reason = reason_};
    if (status_ && order_ == Order::kRun) look_for_cause();
    end();
    Outcome outcome = judge();
    outcome.steps = slot().steps;
    outcome.worked_s = slot().worked_s;
    outcome.step_s = slot().typical_step_s;
    return outcome;
  }

 private:
  [[nodiscard]] Board& board() const { return *held_.back().board; }
  [[nodiscard]] Slot& slot() const { return held_.back().slot(); }
  [[nodiscard]] bool on_gpu() const { return board().info.kind == DeviceKind::kCuda; }
  [[nodiscard]] bool is_in(Phase first, Phase last) const {
    return std::ranges::any_of(
        held_, [&](const Held& one) { return one.slot().phase >= first && one.slot().phase <= last; });
  }

  bool must_end(Order order, const char* reason) {
    order_ = order;
    reason_ = reason;
    return false;
  }

  // await_slot(), supervise() and park() return false if the task is to end, or has ended.
  bool await_slot() {
    for (;;) {
      if (told_to_leave != 0) return must_end(Order::kEnd, "its keeper was told to stop");
      if (std::error_code unknown; !fs::exists(launch_.folder, unknown) && !unknown)
        return must_end(Order::kKill, "its folder was removed");
      if (root_ != 0) {
        slot().heartbeat_s = monotonic_seconds();
        if (reap()) return false;
        if (board().suspended && !slot().released) return must_end(Order::kEnd, kImmovable);
      }
      pollfd waiting{listener_.get(), POLLIN, 0};
      poll(&waiting, 1, kParkedPollMs);
      manager_ = accept_peer(listener_);
      waiting.fd = manager_.get();
      std::optional<Received> request =
          manager_ && poll(&waiting, 1, 1000) > 0 ? receive_message(manager_) : std::nullopt;
      if (!request) continue;
      if (request->message == Message::kCancel) return must_end(Order::kCancel, "cancelled");
      if (request->message == Message::kEnd) return must_end(Order::kEnd, "the host ran short of memory");
      if (request->message == Message::kAttach && take_slot(std::move(request->file))) return true;
    }
  }

  bool supervise() {
    if (root_ == 0) {
      root_ = start_command(launch_, board().info);
      enforcer_.emplace(board(), held_.back().index, launch_, root_);
    }
    slot().process_group = root_;
    for (double glanced_s = 0;;) {
      const std::uint32_t seen = board().signal;
      const double now_s = monotonic_seconds();
      slot().heartbeat_s = now_s;
      if (reap()) return false;
      if (told_to_leave != 0) return must_end(Order::kEnd, "its keeper was told to stop");
      const bool glances = now_s > glanced_s + kGlanceS;
      if (glances) glanced_s = now_s;
      is_orphaned_ = glances && has_hung_up(manager_);
      if (Order running = Order::kRun; is_orphaned_ || board().suspended)
        slot().order.compare_exchange_strong(running, Order::kPark);
      if (is_orphaned_ && launch_.alone) return must_end(Order::kKill, "nothing is profiling it any more");
      if (const Order order = slot().order; order != Order::kRun)
        return order == Order::kPark || must_end(order, "");
      if (slot().phase >= Phase::kCreated && slot().phase <= Phase::kRunning)
        held_.erase(held_.begin(), std::prev(held_.end()));
      const TimeEnforcer::Verdict verdict = enforcer_->patrol(now_s);
      if (!verdict.offence.empty()) return must_end(Order::kKill, verdict.offence.c_str());
      board().wait(seen, verdict.wake_on | kOrders, verdict.until_s);
    }
  }

  bool park() {
    enforcer_->stand_down();
    board().wake(kOrders);
    if (is_in(Phase::kCreated, Phase::kSaving)) {
      const double since_s = monotonic_seconds();
      enforcer_->thaw();
      wait_until([&](double now_s) {
        const bool is_awaited = board().suspended && !board().ended;
        return reap() || !is_in(Phase::kCreated, Phase::kSaving) ||
               now_s - since_s > (is_awaited ? kSaveUnderSuspendS : launch_.save_s);
      });
    }
    if (reap()) return false;
    if (slot().order > Order::kPark) return must_end(slot().order, "");
    bool released = true;
    if (on_gpu()) {
      enforcer_->thaw();
      std::vector<pid_t> users = gpu_users(descendants(getpid()));
      released = with_heartbeats(slot(), [&] { return cuda::move_to_host(users); });
      if (released) moved_to_host_ = std::move(users);
      if (!released && (board().suspended || !is_orphaned_)) return must_end(Order::kEnd, kImmovable);
    }
    enforcer_->freeze();
    // This keeps the time that the task is parked, which delays nobody, from being charged as an overrun.
    slot().confined = slot().work.load().number;
    board().release_turn_of(held_.back().index);
    slot().released = released;
    board().wake(~0U);
    manager_ = Descriptor();
    return true;
  }

  // Runs `work` while keeping the slot's heartbeat going. The driver can take many seconds to move a task's
  // memory, and a silent keeper would be taken for dead.
  static bool with_heartbeats(Slot& slot, const std::function<bool()>& work) {
    std::future<bool> result = std::async(std::launch::async, work);
    while (result.wait_for(std::chrono::milliseconds(kParkedPollMs)) != std::future_status::ready)
      slot.heartbeat_s = monotonic_seconds();
    return result.get();
  }

  bool move_back(Slot& claimed) {
    enforcer_->thaw();
    if (with_heartbeats(claimed, [&] { return cuda::move_to_device(moved_to_host_); })) {
      moved_to_host_.clear();
      return true;
    }
    log::warning("its memory could not be moved back to the GPU, so the task stays parked");
    enforcer_->freeze();
    return false;
  }

  bool take_slot(Descriptor file) {
    std::list<Held> offered;
    Held& next = offered.emplace_back(std::move(file));
    const auto is_mine = [](const Slot& one) {
      return one.keeper == getpid() && one.offered && one.occupied();
    };
    const Slot* found = std::ranges::find_if(next.board->slots, is_mine);
    if (found == std::end(next.board->slots)) return false;
    const auto index = static_cast<int>(found - next.board->slots);
    if (!moved_to_host_.empty()) {
      // In this order, either a stage that is being suspended sees the claim, or the keeper sees the
      // suspension.
      Slot& claimed = next.board->slots[index];
      claimed.heartbeat_s = monotonic_seconds();
      claimed.released = false;
      if (next.board->suspended || !move_back(claimed)) {
        claimed.released = true;
        next.board->wake(kOrders);
        sleep(1);
        return false;
      }
    }
    if (!held_.empty() && next.board->info.id.str() == board().info.id.str() && index == held_.back().index) {
      Order parked = Order::kPark;
      slot().order.compare_exchange_strong(parked, Order::kRun);
      slot().released = slot().offered = false;
      board().wake(kOrders);
      return true;
    }
    next.index = index;
    dup2(next.board.file(), kBoardDescriptor);
    yield_to_stage(launch_, next.board->info);
    if (root_ != 0) {
      next.slot().worked_s = slot().worked_s.load();
      next.slot().steps = slot().steps.load();
      next.slot().phase = slot().phase == Phase::kStarting || slot().phase == Phase::kFinished
                              ? slot().phase.load()
                              : Phase::kMoving;
      next.slot().offered = false;
      slot().moved = true;
      enforcer_->thaw();
      enforcer_.emplace(*next.board, index, launch_, root_);
      // A task that has mapped a board may write to its slot there until it has found the new one.
      if (slot().pid == 0 && slot().imperative) held_.pop_back();
    }
    next.slot().offered = false;
    held_.splice(held_.end(), offered);
    return true;
  }

  // Whether the command was ended by that signal, or is a shell whose child was.
  [[nodiscard]] bool died_of(int number) const {
    const int status = status_.value_or(0);
    return WIFSIGNALED(status) ? WTERMSIG(status) == number : WEXITSTATUS(status) == 128 + number;
  }

  // Finds out why the command ended with no order from the keeper. The whole job may be ending, and its
  // signal may have reached the command before the keeper.
  void look_for_cause() {
    const double until_s = monotonic_seconds() + kSignalsApartS;
    if (status_ != 0 && !died_of(SIGTERM))
      wait_until([&](double now_s) { return told_to_leave != 0 || now_s > until_s; });
    if (slot().order == Order::kEnd) {
      must_end(Order::kEnd, "");
    } else if (told_to_leave != 0 || died_of(SIGTERM)) {
      asked_by_signal_ = slot().imperative;
      must_end(Order::kEnd, "it was told to stop");
    }
  }

  // Whether both the command and the task have ended. The task may outlive a shell that started it, and still
  // save.
  bool is_gone() {
    const bool takes_turns =
        is_in(Phase::kCreated, Phase::kMoving) || is_in(Phase::kLeaving, Phase::kLeaving);
    return reap() && !(takes_turns && slot().pid != 0 && kill(slot().pid, 0) == 0);
  }

  void wait_until(const auto& is_over) {
    while (!is_over(monotonic_seconds()) && slot().order != Order::kKill) {
      const double now_s = monotonic_seconds();
      slot().heartbeat_s = now_s;
      board().wait(board().signal, kOrders, now_s + 0.01);
    }
  }

  // Freezes a GPU task and gives its kernels time to finish. Under MPS, ending a client whose kernels are
  // still running can take the other clients down.
  void drain() {
    if (!on_gpu() || !moved_to_host_.empty()) return;
    enforcer_->freeze();
    usleep(static_cast<useconds_t>(kDrainS * 1e6));
  }

  void end() {
    enforcer_->stand_down();
    const bool runs = order_ == Order::kRun ? !status_ : !is_gone();
    if (runs) {
      for (const Held& one : held_) one.slot().order = order_;
      board().wake(kOrders);
    }
    if (runs && order_ != Order::kKill && moved_to_host_.empty()) {
      // A task that has not begun taking turns cannot see the order.
      asked_by_signal_ = !is_in(Phase::kCreated, Phase::kLeaving);
      if (asked_by_signal_) {
        drain();
        for (const pid_t process : descendants(getpid())) kill(process, SIGTERM);
      }
      enforcer_->thaw();
      const double until_s = monotonic_seconds() + launch_.save_s;
      wait_until([&](double now_s) { return is_gone() || now_s > until_s; });
    }
    if (!status_) drain();
    if (on_gpu() && mps_is_running())
      with_heartbeats(slot(), [] { return terminate_mps_clients(gpu_users(descendants(getpid()))); });
    kill_all();
  }

  // Reaps the children that have ended. Returns true once the command itself has ended.
  bool reap() {
    int status = 0;
    for (pid_t child; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (child == root_) status_ = status;
    }
    return status_.has_value();
  }

  void kill_all() {
    kill(-root_, SIGKILL);
    for (pid_t reaped = 0; reaped >= 0;) {
      for (const pid_t process : descendants(getpid())) kill(process, SIGKILL);
      slot().heartbeat_s = monotonic_seconds();
      while ((reaped = waitpid(-1, nullptr, WNOHANG)) > 0) continue;
      if (reaped == 0) usleep(2000);
    }
  }

  [[nodiscard]] Outcome judge() const {
    if (status_ == 0 && !is_in(Phase::kLeaving, Phase::kLeaving) && !asked_by_signal_)
      return {.result = "finished", .reason = "finished"};
    if (order_ == Order::kEnd)
      return {.result = "evicted",
              .reason = reason_,
              .may_have_finished =
                  (asked_by_signal_ && status_ == 0) || is_in(Phase::kFinished, Phase::kFinished)};
    if (order_ == Order::kCancel) return {.result = "cancelled", .reason = "cancelled"};
    if (order_ == Order::kKill) return {.result = "killed", .reason = reason_};
    const int status = status_.value_or(0);
    return {.result = "failed",
            .reason = WIFSIGNALED(status) ? std::format("crashed with signal {} ({})", WTERMSIG(status),
                                                        strsignal(WTERMSIG(status)))
                                          : std::format("exited with status {}", WEXITSTATUS(status)),
            .was_killed = died_of(SIGKILL) && !is_in(Phase::kFinished, Phase::kFinished)};
  }

  static constexpr const char* kImmovable =
      "its GPU memory was needed, and the driver could not move it to the host";

  const Launch& launch_;
  const Descriptor& listener_;
  Descriptor manager_;
  std::list<Held> held_;  // The slots that the keeper holds; the last is the current one.
  std::optional<TimeEnforcer> enforcer_;
  std::vector<pid_t> moved_to_host_;
  pid_t root_ = 0;
  std::optional<int> status_;  // The command's wait status, if it ended by itself.
  Order order_ = Order::kRun;
  std::string reason_;  // Why the task is ending; empty if the manager knows why.
  bool is_orphaned_ = false;
  bool asked_by_signal_ = false;
};

}  // namespace

Outcome keep(const Launch& launch, const Descriptor& listener) {
  watch_signals();
  return Keeper(launch, listener).run();
}

}  // namespace millrace::harvest
