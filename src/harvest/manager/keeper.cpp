#include "harvest/manager/keeper.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "harvest/manager/processes.h"
#include "harvest/manager/time_enforcer.h"

namespace millrace::harvest {
namespace {

constexpr int kLockDescriptor = kBoardDescriptor + 1;
constexpr double kDrainBeforeKillS = 0.5;

volatile std::sig_atomic_t told_to_leave = 0;

Descriptor lock_folder(const fs::path& folder) {
  Descriptor file(open((folder / "keeper.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  return file && flock(file.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(file) : Descriptor();
}

// Closes everything else of the manager's: its socket and lock must not outlive it.
void keep_only(int board, int lock) {
  const int high_board = fcntl(board, F_DUPFD, kLockDescriptor + 1);
  const int high_lock = fcntl(lock, F_DUPFD, kLockDescriptor + 1);
  dup2(high_board, kBoardDescriptor);
  dup3(high_lock, kLockDescriptor, O_CLOEXEC);
  std::vector<int> open_files;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd"))
    open_files.push_back(std::stoi(entry.path().filename()));
  for (const int file : open_files) {
    if (file > kLockDescriptor) close(file);
  }
}

void watch_signals(pid_t manager) {
  // Without SA_RESTART, so that each of these cuts a wait short.
  struct sigaction action{};
  action.sa_handler = [](int number) { told_to_leave = told_to_leave != 0 || number != SIGCHLD; };
  action.sa_flags = SA_NOCLDSTOP;
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGCHLD}) sigaction(number, &action, nullptr);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != manager) told_to_leave = 1;
}

class Keeper {
 public:
  Keeper(Board& board, const Launch& launch)
      : board_(board), slot_(board.slots[launch.slot]), launch_(launch) {}

  Outcome run() {
    if (!leaving()) supervise();
    Outcome outcome = judge();
    outcome.steps = slot_.steps;
    outcome.worked_s = slot_.worked_s;
    outcome.step_s = slot_.typical_step_s;
    return outcome;
  }

 private:
  // Turns every reason to leave into an order on the slot, where the task sees it too.
  bool leaving() {
    Order running = Order::kRun;
    if ((told_to_leave != 0 || board_.suspended) &&
        slot_.order.compare_exchange_strong(running, Order::kEvict)) {
      reason_ = board_.suspended ? "its stage was suspended or has ended" : "the manager stopped";
      board_.wake(kOrders);
    }
    return slot_.order != Order::kRun;
  }

  void supervise() {
    root_ = start_command(launch_, board_.info);
    TimeEnforcer enforcer(board_, launch_, root_);
    for (;;) {
      const std::uint32_t seen = board_.signal;
      const double now_s = monotonic_seconds();
      slot_.heartbeat_s = now_s;
      if (reap() || leaving()) break;
      const TimeEnforcer::Verdict verdict = enforcer.patrol(now_s);
      if (!verdict.offence.empty()) {
        reason_ = verdict.offence;
        slot_.order = Order::kKill;
        break;
      }
      board_.wait(seen, verdict.wake_on | kOrders, verdict.until_s);
    }
    enforcer.stand_down();
    if (!status_ && slot_.order != Order::kKill) see_out(enforcer);
    if (!status_ && board_.info.kind == DeviceKind::kCuda) {
      // Under MPS, killing a client whose kernels are still running can take the other clients down.
      enforcer.freeze();
      usleep(static_cast<useconds_t>(kDrainBeforeKillS * 1e6));
    }
    kill_all();
  }

  // Gives the task its time to save and exit.
  void see_out(TimeEnforcer& enforcer) {
    // A task that has not begun taking turns cannot see the order.
    asked_by_signal_ = slot_.phase <= Phase::kCreating;
    if (asked_by_signal_) {
      for (const pid_t process : descendants(getpid())) kill(process, SIGTERM);
    }
    enforcer.thaw();
    const double until_s = monotonic_seconds() + launch_.save_s;
    for (double now_s = 0; now_s < until_s && slot_.order != Order::kKill && !reap();) {
      slot_.heartbeat_s = now_s = monotonic_seconds();
      board_.wait(board_.signal, kOrders, now_s + 0.05);
    }
  }

  // True once the command itself has ended.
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
      slot_.heartbeat_s = monotonic_seconds();
      while ((reaped = waitpid(-1, nullptr, WNOHANG)) > 0) continue;
      if (reaped == 0) usleep(2000);
    }
  }

  [[nodiscard]] Outcome judge() const {
    const bool clean = status_ == 0;
    const Order order = slot_.order;
    if (clean && (slot_.phase == Phase::kFinished || (slot_.phase != Phase::kLeaving && !asked_by_signal_))) {
      return {.result = "finished", .reason = "finished"};
    }
    if (order == Order::kEvict) return {.result = "evicted", .reason = reason_};
    if (order == Order::kCancel) return {.result = "cancelled", .reason = "cancelled"};
    if (order == Order::kKill) return {.result = "killed", .reason = reason_};
    const int status = status_.value_or(0);
    return {.result = "failed",
            .reason = WIFSIGNALED(status) ? std::format("crashed with signal {} ({})", WTERMSIG(status),
                                                        strsignal(WTERMSIG(status)))
                                          : std::format("exited with status {}", WEXITSTATUS(status))};
  }

  Board& board_;
  Slot& slot_;
  const Launch& launch_;
  pid_t root_ = 0;
  std::optional<int> status_;  // The command's, if it ended by itself.
  std::string reason_;
  bool asked_by_signal_ = false;
};

[[noreturn]] void become_keeper(const SharedBoard& board, const Launch& launch, int lock, pid_t manager) {
  try {
    prctl(PR_SET_NAME, "millrace-keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    watch_signals(manager);
    keep_only(board.file(), lock);
    enter_background_session(launch, board->info);
    write_file(launch.folder / "outcome.json", encode(Keeper(*board, launch).run()), 0600);
  } catch (const std::exception& error) {
    log::error("task {}: {}", launch.task.id, error.what());
  }
  board->slots[launch.slot].phase = Phase::kGone;
  board->release_turn_of(launch.slot);
  board->wake(~0U);
  _exit(0);
}

}  // namespace

pid_t start_keeper(const SharedBoard& board, const Launch& launch) {
  fs::create_directories(launch.folder);
  const Descriptor lock = lock_folder(launch.folder);
  if (!lock) throw Error("cannot lock {}: {}", launch.folder.string(), std::strerror(errno));
  fs::remove(launch.folder / "outcome.json");
  Slot& slot = board->slots[launch.slot];
  std::memset(static_cast<void*>(&slot), 0, sizeof slot);
  slot.task = launch.task.id;
  slot.name.assign(launch.task.spec.name);
  slot.imperative = launch.task.spec.imperative;
  slot.grace_s = launch.grace_s;
  slot.heartbeat_s = monotonic_seconds();
  slot.phase = Phase::kStarting;
  const pid_t manager = getpid();
  const pid_t keeper = fork();
  if (keeper == 0) become_keeper(board, launch, lock.get(), manager);
  if (keeper > 0) return keeper;
  slot.phase = Phase::kFree;
  throw Error("cannot start a process: {}", std::strerror(errno));
}

bool keeper_is_alive(const fs::path& folder) { return !lock_folder(folder) && errno == EWOULDBLOCK; }

std::optional<Outcome> read_outcome(const fs::path& folder) {
  const fs::path path = folder / "outcome.json";
  try {
    return decode<Outcome>(read_text(path), path.string());
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace millrace::harvest
