#include "millrace/task.h"

#include <fcntl.h>

#include <sysexits.h>

#include <csignal>
#include <cstdlib>
#include <limits>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "harvest/client/board.h"
#include "harvest/client/checkpoint.h"
#include "harvest/client/cuda.h"

namespace millrace::harvest {
namespace {

constexpr double kLeastOverrunS = 20e-6;  // A shorter overrun is only the cost of reading the clocks.

constexpr double kStarvedS = 1;  // A task is starved after this much bubble time without a step.
constexpr double kLookAgainS = 0.02;

// Slurm ends a job by sending SIGTERM to each of its processes, in no fixed order. While this exists, the
// signal asks the task to save and leave, unless the program has a handler of its own.
class Termination {
 public:
  Termination() {
    sigaction(SIGTERM, nullptr, &before_);
    if (before_.sa_handler != SIG_DFL) return;
    owner = getpid();
    struct sigaction action{};
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART;
    sigaction(SIGTERM, &action, nullptr);
  }
  Termination(const Termination&) = delete;
  ~Termination() {
    struct sigaction now{};
    sigaction(SIGTERM, nullptr, &now);
    if (now.sa_handler == on_signal) sigaction(SIGTERM, &before_, nullptr);
  }

  static bool is_asked() { return asked; }

 private:
  static void on_signal(int number) {
    asked = true;
    if (getpid() == owner) return;
    // A forked helper has inherited the handler, and must die as usual.
    std::signal(number, SIG_DFL);
    std::raise(number);
  }

  static inline std::atomic<bool> asked = false;
  static inline std::atomic<pid_t> owner = 0;
  struct sigaction before_{};
};

struct BoardSlot {
  std::unique_ptr<SharedBoard> board;
  int index = -1;
};

// Finds the task's slot on the keeper's current board. The board that the task inherited is used only where
// the keeper's cannot be opened.
BoardSlot find_board_slot(int keeper, bool may_inherit) {
  Descriptor file(open(std::format("/proc/{}/fd/{}", keeper, kBoardDescriptor).c_str(), O_RDWR | O_CLOEXEC));
  if (!SharedBoard::is_board(file.get()) && may_inherit)
    file = Descriptor(fcntl(kBoardDescriptor, F_DUPFD_CLOEXEC, 0));
  if (!SharedBoard::is_board(file.get())) return {};
  BoardSlot seat{std::make_unique<SharedBoard>(std::move(file))};
  for (int at = 0; at < kSlots; ++at) {
    const Slot& slot = (*seat.board)->slots[at];
    if (slot.keeper == keeper && slot.occupied() && !slot.moved && !slot.offered) seat.index = at;
  }
  return seat;
}

// Drives one task through its states, in the bubbles of whichever stage its keeper is on.
class Runner {
 public:
  Runner(IterativeTask& task, BoardSlot seat, const fs::path& folder)
      : task_(task), seat_(std::move(seat)), checkpoint_(folder) {}

  bool run() {
    slot().steps = checkpoint_.steps();
    task_.create();
    const Termination termination;
    slot().need.store({.trial = true});
    slot().phase = Phase::kCreated;
    board().wake(kOrders);
    while (!finished_ && order() <= Order::kPark) {
      if (is_adrift_ || (slot().too_slow && slot().order == Order::kRun)) {
        step_without_turn();
      } else {
        slot().order == Order::kPark ? park() : advance();
      }
    }
    if (finished_) checkpoint_.withdraw();
    const Phase was = stand_aside(finished_ ? Phase::kFinished : Phase::kLeaving);
    if (!finished_ && was != Phase::kCreated && order() == Order::kEnd) save();
    task_.stop();
    return finished_;
  }

 private:
  [[nodiscard]] Board& board() const { return **seat_.board; }
  [[nodiscard]] Slot& slot() const { return board().slots[seat_.index]; }

  // Returns the slot's order. A SIGTERM to the task becomes Order::kEnd in the slot, so that the keeper
  // learns of it too.
  Order order() {
    if (Termination::is_asked() && slot().order < Order::kEnd) slot().order = Order::kEnd;
    return slot().order;
  }

  // Pauses the task, gives up its turn and enters the phase `next`. Returns the phase to come back to.
  Phase stand_aside(Phase next) {
    if (slot().phase == Phase::kRunning) task_.pause();
    const Phase was = slot().phase.exchange(next);
    board().release_turn_of(seat_.index);
    board().wake(~0U);
    return was == Phase::kCreated ? was : Phase::kPaused;
  }

  void save() try { checkpoint_.save(task_, slot().steps); } catch (const std::exception& error) {
    log::warning("this task could not save: {}", error.what());
  }

  void park() {
    const Phase was = stand_aside(Phase::kSaving);
    if (was != Phase::kCreated) save();
    slot().phase = Phase::kParked;
    board().wake(kOrders);
    while (order() == Order::kPark && !(slot().moved && move()))
      board().wait(board().signal, kOrders, monotonic_seconds() + kLookAgainS);
    slot().phase = was;
    board().wake(~0U);
  }

  bool move() {
    BoardSlot next = find_board_slot(slot().keeper, false);
    is_adrift_ = !next.board;
    if (next.index < 0) return is_adrift_;
    const std::uint64_t steps = slot().steps;
    std::swap(seat_, next);
    slot().pid = getpid();
    slot().steps = steps;
    slot().need.store({.trial = true});
    stepped_clock_s_ = board().bubble.load().clock_s(monotonic_seconds());
    return true;
  }

  // Runs a step without taking the turn, for a task that the keeper freezes between bubbles.
  void step_without_turn() {
    if (slot().phase == Phase::kCreated) init();
    if (slot().phase.exchange(Phase::kRunning) != Phase::kRunning) task_.start();
    if (board().turn == seat_.index + 1) board().turn = 0;
    begin_work();
    finished_ = !task_.step();
    if (board().info.kind == DeviceKind::kCuda) cuda::synchronize();
    slot().work.store({});
    ++slot().steps;
  }

  struct Timing {
    double length_s = 0;  // How long the work would have taken with the device to itself.
    bool stopped = false;
  };

  void advance() {
    const std::uint32_t seen = board().signal;
    if (slot().phase != Phase::kCreated) slot().need.store(profile_.need(board().terms()));
    const double now_s = monotonic_seconds();
    const std::optional<int> next = board().next_in_turn(now_s);
    if (next == seat_.index && take_turn()) return slot().phase == Phase::kCreated ? init() : step(now_s);
    if (slot().phase == Phase::kRunning) {
      watched([&] { task_.pause(); });
      slot().phase = Phase::kPaused;
      return;
    }
    const bool had_turn = board().turn == seat_.index + 1;
    if (had_turn) board().turn = 0;
    // The task that is next may have gone to sleep while this one still had the better claim.
    if (next && next != seat_.index && (had_turn || woken_)) board().wake(turn_of(*next));
    const Bubble bubble = board().bubble.load();
    if (on_cpu() && board().longest_s > 0 && slot().need.load().step_s > board().longest_s &&
        bubble.clock_s(now_s) > stepped_clock_s_ + kStarvedS)
      slot().too_slow = true;
    const bool may_grow = bubble.open && !bubble.open_ended;
    const double until_s = may_grow ? std::max(board().overdue_s(bubble), now_s + kLookAgainS) : now_s + 1;
    const bool undisturbed = board().signal == seen;
    if (undisturbed) board().wait(seen, kBubbleBegan | kOrders | turn_of(seat_.index), until_s);
    woken_ = undisturbed;
  }

  bool take_turn() {
    int holder = 0;
    return board().turn.compare_exchange_strong(holder, seat_.index + 1) || holder == seat_.index + 1;
  }

  void init() {
    watched([&] {
      task_.init();
      checkpoint_.restore(task_);
    });
    slot().phase = Phase::kPaused;
  }

  void step(double now_s) {
    const Offer offer = board().offer(now_s).value_or(Offer{});
    const double allowed_s = offer.open_ended ? std::numeric_limits<double>::infinity()
                                              : std::max(offer.remaining_s, 1.5 * slot().need.load().step_s);
    if (slot().phase.exchange(Phase::kRunning) != Phase::kRunning) watched([&] { task_.start(); });
    const Timing timing = watched([&] { finished_ = !task_.step(); });
    ++slot().steps;
    profile_.observe(timing.length_s, timing.stopped && timing.length_s > allowed_s + slot().grace_s);
    slot().typical_step_s = profile_.typical_s();
    if (profile_.repeat_offender() && !finished_) slot().too_slow = true;
    stepped_clock_s_ = board().bubble.load().clock_s(now_s);
    // A stage that wakes in another scheduling group may not preempt this thread at once.
    if (on_cpu()) sched_yield();
  }

  Work begin_work() {
    Work work{
        .number = ++works_, .start_frozen_s = slot().frozen_s, .start_queued_s = queued_seconds(schedstat_)};
    work.start_s = monotonic_seconds();
    work.start_clock_s = board().bubble.load().clock_s(work.start_s);
    slot().work.store(work);
    return work;
  }

  // Runs `body` where the keeper can see it, and accounts for its time inside and outside bubbles.
  template <typename Body>
  Timing watched(const Body& body) {
    const Work work = begin_work();
    body();
    if (board().info.kind == DeviceKind::kCuda) cuda::synchronize();
    const double end_s = monotonic_seconds();
    const double inside_s = board().bubble.load().clock_s(end_s) - work.start_clock_s;
    slot().work.store({});

    const double queued_s = queued_seconds(schedstat_) - work.start_queued_s;
    const double awake_s = end_s - work.start_s - (slot().frozen_s - work.start_frozen_s);
    const Timing timing{std::max(0.0, awake_s - queued_s), slot().confined == work.number};
    // A GPU is held while the thread waits for a core; a CPU is not.
    const double held_s = on_cpu() ? timing.length_s : awake_s;
    board().record_work(slot(), work.start_s, end_s, std::clamp(inside_s, 0.0, std::max(held_s, 0.0)));
    // The keeper has already charged the overrun of work that it stopped.
    if (!timing.stopped && held_s - inside_s > kLeastOverrunS) {
      board().overrun_s += held_s - inside_s;
      ++board().overruns;
    }
    return timing;
  }

  [[nodiscard]] bool on_cpu() const { return board().info.kind == DeviceKind::kCpu; }

  IterativeTask& task_;
  BoardSlot seat_;
  Checkpoint checkpoint_;
  Descriptor schedstat_{open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC)};
  StepProfile profile_;
  std::uint64_t works_ = 0;
  double stepped_clock_s_ = 0;
  bool is_adrift_ = false;  // Whether the task cannot reach the board that it was moved to.
  bool woken_ = false;
  bool finished_ = false;
};

bool run_straight(IterativeTask& task, std::atomic<std::uint64_t>* steps) {
  task.create();
  task.init();
  task.start();
  for (bool more = true; more;) {
    more = task.step();
    if (steps != nullptr) ++*steps;
  }
  task.pause();
  task.stop();
  return true;
}

// Turns an unfinished task's exit status of 0 into a failure, so that `task && publish` does not take part of
// a result for the whole.
void refuse_success(int status, void* /*unused*/) {
  if (status != 0) return;
  std::fflush(nullptr);
  _exit(EX_TEMPFAIL);
}

}  // namespace

bool run(IterativeTask& task) {
  const std::optional<std::string> keeper = environment(kKeeperVariable);
  if (!keeper) return run_straight(task, nullptr);
  const std::optional<std::string> folder = environment(kFolderVariable);
  BoardSlot seat = find_board_slot(static_cast<int>(parse_number(*keeper).value_or(0)), true);
  if (!seat.board || !folder)
    throw Error(
        "cannot reach the stage: descriptor 3 was not passed on, or the manager is another version of "
        "Millrace");
  if (seat.index < 0) return run_straight(task, nullptr);
  Slot& slot = (*seat.board)->slots[seat.index];
  // Only one run() can take turns. Any other is confined to bubbles by the keeper, like an unmodified
  // command.
  Phase starting = Phase::kStarting;
  const bool takes_turns = !slot.imperative && slot.phase.compare_exchange_strong(starting, Phase::kCreating);
  if (takes_turns || slot.imperative) slot.pid = getpid();
  if (!takes_turns) return run_straight(task, &slot.steps);
  if (Runner(task, std::move(seat), *folder).run()) return true;
  on_exit(refuse_success, nullptr);
  return false;
}

}  // namespace millrace::harvest
