#include "millrace/task.h"

#include <fcntl.h>

#include <fstream>
#include <limits>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/system.h"
#include "harvest/client/board.h"
#include "harvest/client/cuda.h"

namespace millrace::harvest {
namespace {

constexpr double kLeastOverrunS = 20e-6;  // Less is the cost of reading the clocks.

// What a task saved when it was last evicted. A save that is cut short leaves the one before it in force.
class Checkpoint {
 public:
  explicit Checkpoint(const fs::path& task_folder) : root_(task_folder / "saved") {
    int version = 0;
    std::ifstream(root_ / "latest") >> version >> generation_ >> steps_;
    if (version != kVersion) generation_ = steps_ = 0;
  }

  [[nodiscard]] std::uint64_t steps() const { return steps_; }

  void restore(IterativeTask& task) const {
    if (generation_ > 0) task.restore(folder(generation_));
  }

  void save(IterativeTask& task, std::uint64_t steps) const {
    const fs::path next = folder(generation_ + 1);
    fs::remove_all(next);
    fs::create_directories(next);
    if (!task.save(next)) return;
    write_file(root_ / "latest", std::format("{} {} {}\n", kVersion, generation_ + 1, steps));
    fs::remove_all(folder(generation_));
  }

 private:
  static constexpr int kVersion = 1;

  [[nodiscard]] fs::path folder(std::uint64_t generation) const { return root_ / std::to_string(generation); }

  fs::path root_;
  std::uint64_t generation_ = 0;
  std::uint64_t steps_ = 0;
};

// Drives one task through its states, in the bubbles of one board.
class Runner {
 public:
  Runner(IterativeTask& task, Board& board, int slot, const fs::path& folder)
      : task_(task), board_(board), index_(slot), slot_(board.slots[slot]), checkpoint_(folder) {}

  bool run() {
    slot_.pid = getpid();
    slot_.steps = checkpoint_.steps();
    task_.create();
    slot_.need.store({.trial = true});
    slot_.phase = Phase::kCreated;
    board_.wake(kOrders);
    while (!finished_ && slot_.order == Order::kRun) advance();
    if (slot_.phase == Phase::kRunning) task_.pause();
    const bool has_state = slot_.phase != Phase::kCreated;
    slot_.phase = finished_ ? Phase::kFinished : Phase::kLeaving;
    board_.release_turn_of(index_);
    board_.wake(~0U);
    if (!finished_ && has_state && slot_.order == Order::kEvict) checkpoint_.save(task_, slot_.steps);
    task_.stop();
    return finished_;
  }

 private:
  struct Timing {
    double length_s = 0;  // As it would have been with the device to itself.
    bool stopped = false;
  };

  void advance() {
    const std::uint32_t seen = board_.signal;
    if (slot_.phase != Phase::kCreated) slot_.need.store(profile_.need(board_.terms()));
    const double now_s = monotonic_seconds();
    const std::optional<int> next = board_.next_in_turn(now_s);
    if (next == index_ && take_turn()) return slot_.phase == Phase::kCreated ? init() : step(now_s);
    if (slot_.phase == Phase::kRunning) {
      watched([&] { task_.pause(); });
      slot_.phase = Phase::kPaused;
      return;
    }
    const bool had_turn = board_.turn == index_ + 1;
    if (had_turn) board_.turn = 0;
    // The task that is next may have gone to sleep while this one still had the better claim.
    if (next && next != index_ && (had_turn || woken_)) board_.wake(turn_of(*next));
    const bool undisturbed = board_.signal == seen;
    if (undisturbed) board_.wait(seen, kBubbleBegan | kOrders | turn_of(index_), now_s + 1);
    woken_ = undisturbed;
  }

  bool take_turn() {
    int holder = 0;
    return board_.turn.compare_exchange_strong(holder, index_ + 1) || holder == index_ + 1;
  }

  void init() {
    watched([&] {
      task_.init();
      checkpoint_.restore(task_);
    });
    slot_.phase = Phase::kPaused;
  }

  void step(double now_s) {
    const Offer offer = board_.offer(now_s).value_or(Offer{});
    const double allowed_s = offer.open_ended ? std::numeric_limits<double>::infinity()
                                              : std::max(offer.remaining_s, 1.5 * slot_.need.load().step_s);
    if (slot_.phase.exchange(Phase::kRunning) != Phase::kRunning) watched([&] { task_.start(); });
    const Timing timing = watched([&] { finished_ = !task_.step(); });
    ++slot_.steps;
    profile_.observe(timing.length_s, timing.stopped && timing.length_s > allowed_s + slot_.grace_s);
    slot_.typical_step_s = profile_.typical_s();
    if (profile_.repeat_offender() && !finished_) slot_.repeat_offender = true;
    // A stage that wakes in another scheduling group may not preempt this thread at once.
    if (on_cpu()) sched_yield();
  }

  // Runs `body` where the keeper can see it, and accounts for its time inside and outside bubbles.
  template <typename Body>
  Timing watched(const Body& body) {
    Work work{
        .number = ++works_, .start_frozen_s = slot_.frozen_s, .start_queued_s = queued_seconds(schedstat_)};
    work.start_s = monotonic_seconds();
    work.start_clock_s = board_.bubble.load().clock_s(work.start_s);
    slot_.work.store(work);
    body();
    if (board_.info.kind == DeviceKind::kCuda) cuda::synchronize();
    const double end_s = monotonic_seconds();
    const double inside_s = board_.bubble.load().clock_s(end_s) - work.start_clock_s;
    slot_.work.store({});

    const double queued_s = queued_seconds(schedstat_) - work.start_queued_s;
    const double awake_s = end_s - work.start_s - (slot_.frozen_s - work.start_frozen_s);
    const Timing timing{std::max(0.0, awake_s - queued_s), slot_.confined == work.number};
    // A GPU is held while the thread waits for a core; a CPU is not.
    const double held_s = on_cpu() ? timing.length_s : awake_s;
    board_.record_work(slot_, work.start_s, end_s, std::clamp(inside_s, 0.0, std::max(held_s, 0.0)));
    // Work that was stopped has been charged by the keeper.
    if (!timing.stopped && held_s - inside_s > kLeastOverrunS) {
      board_.overrun_s += held_s - inside_s;
      ++board_.overruns;
    }
    return timing;
  }

  [[nodiscard]] bool on_cpu() const { return board_.info.kind == DeviceKind::kCpu; }

  IterativeTask& task_;
  Board& board_;
  int index_;
  Slot& slot_;
  Checkpoint checkpoint_;
  Descriptor schedstat_{open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC)};
  StepProfile profile_;
  std::uint64_t works_ = 0;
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

// A launcher between the keeper and this process may have closed the inherited descriptor.
Descriptor open_board(int keeper) {
  if (SharedBoard::is_board(kBoardDescriptor)) return Descriptor(fcntl(kBoardDescriptor, F_DUPFD_CLOEXEC, 0));
  const std::string path = std::format("/proc/{}/fd/{}", keeper, kBoardDescriptor);
  Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file)
    throw Error("cannot reach the stage: descriptor 3 was not passed on, and {} is closed to this process",
                path);
  return file;
}

}  // namespace

bool run(IterativeTask& task) {
  const std::optional<std::string> seat = environment(kSlotVariable);
  if (!seat) return run_straight(task, nullptr);
  int index = -1;
  int keeper = 0;
  std::istringstream(*seat) >> index >> keeper;
  const std::optional<std::string> folder = environment(kFolderVariable);
  if (index < 0 || index >= kSlots || !folder)
    throw Error("${} was not set by the harvest manager", kSlotVariable);
  const SharedBoard board(open_board(keeper));
  Slot& slot = board->slots[index];
  // Only one run() can take turns. Any other is confined to bubbles by the keeper, like an unmodified
  // command.
  Phase starting = Phase::kStarting;
  if (slot.imperative || !slot.phase.compare_exchange_strong(starting, Phase::kCreating)) {
    return run_straight(task, &slot.steps);
  }
  return Runner(task, *board, index, *folder).run();
}

}  // namespace millrace::harvest
