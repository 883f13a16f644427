#pragma once

#include <sched.h>

#include <optional>

#include "harvest/client/descriptor.h"
#include "harvest/client/shared.h"
#include "harvest/policy/admission.h"
#include "harvest/policy/history.h"

// The board is the memory that one stage shares with the manager, its side tasks and their keepers. The stage
// makes it, so it outlives a manager, and never takes an index or a pointer from it. Times are seconds on the
// monotonic clock.
namespace millrace::harvest {

inline constexpr std::uint64_t kBoardVersion = 3;
inline constexpr int kSlots = 24;  // A parked task keeps its slot.
inline constexpr int kMostTasksPerStage = 8;
inline constexpr int kLabels = 1024;

enum class DeviceKind : std::uint32_t { kCpu, kCuda, kEmulated };

// Written once, before the board is shared.
struct StageInfo {
  Text<64> id;  // Unique on this host, for all time.
  Text<96> job;
  Text<64> device;
  Text<64> device_id;  // The same for every stage on one device: "cpu", a GPU's UUID, or "emulated:NAME".
  DeviceKind kind;
  int ordinal;  // Of a GPU, in the stage's process.
  int index;
  int stage_count;
  std::uint64_t memory_bytes;
  double slowdown_budget;
  double latency_budget_s;
  double created_s;
  cpu_set_t cores;
};

// The bubble that is open, or else the last one.
struct Bubble {
  std::uint64_t number = 0;
  double start_s = 0;
  double deadline_s = 0;
  double closed_total_s = 0;  // The lengths of all bubbles that have ended, added up.
  std::uint32_t label = 0;
  bool open = false;
  bool open_ended = false;
  bool withheld = false;  // From side work, to see how long it lasts without any.

  // A clock that runs only in bubbles.
  [[nodiscard]] double clock_s(double now_s) const {
    return closed_total_s + (open ? std::max(0.0, now_s - start_s) : 0);
  }
};

struct Label {
  Text<48> name;
  std::atomic<std::uint64_t> count;
  std::atomic<double> total_s;
  std::atomic<double> expected_s;
  std::atomic<bool> recurring;  // False once it has stopped appearing.
  std::atomic<bool> open_ended;
  std::atomic<double> free_bytes;  // The manager's latest reading while this bubble was open.
};

struct Span {
  double start_s = 0;
  double end_s = 0;
  std::int64_t owner = 0;  // A label for a bubble, a task for side work.
};

struct StepTimes {
  Moments alone;
  Moments harvested;
};

// The governor's accounts, kept here so that a new manager carries on from them.
struct Ledger {
  double charged_overrun_s = 0;  // How much of Board::overrun_s has been accounted for.
  double delay_s = 0;
  double held_s = 0;
  Moments delay_share;  // One sample for each window of a few seconds.
};

// An init, a step or a hook that is under way.
struct Work {
  std::uint64_t number = 0;  // Zero if there is none.
  double start_s = 0;
  double start_clock_s = 0;
  double start_frozen_s = 0;
  double start_queued_s = 0;
};

enum class Phase : std::uint32_t {
  kFree,
  kStarting,  // The process has not called run().
  kCreating,
  kCreated,
  kPaused,
  kRunning,
  kSaving,  // Before it is parked.
  kParked,
  kMoving,  // It has not yet found this slot, having been on another.
  kFinished,
  kLeaving,  // It was told to, and is saving or stopping.
  kGone,
};

// A parked task is frozen with its state. One that is to end may save first.
enum class Order : std::uint32_t { kRun, kPark, kEnd, kCancel, kKill };

struct Slot {
  // From the manager.
  std::int64_t task;
  Text<64> name;
  bool imperative;
  double grace_s;
  int keeper;
  std::atomic<bool> offered;  // The keeper has yet to take it.
  std::atomic<int> rank;
  std::atomic<Order> order;
  // From the task.
  std::atomic<Phase> phase;
  std::atomic<int> pid;
  std::atomic<std::uint64_t> steps;
  std::atomic<double> typical_step_s;
  std::atomic<double> worked_s;
  std::atomic<bool> too_slow;  // Its steps do not fit, so the keeper takes its turns.
  Published<Need> need;
  Published<Work> work;
  // From the keeper.
  std::atomic<int> process_group;       // Of its command.
  std::atomic<bool> gated;              // The keeper takes turns for it, by freezing and thawing.
  std::atomic<std::uint64_t> confined;  // The number of the last work that outstayed its grace.
  std::atomic<bool> released;           // It is parked, and holds none of a GPU's memory.
  std::atomic<bool> moved;              // Its keeper has a newer slot.
  std::atomic<double> frozen_s;
  std::atomic<double> heartbeat_s;

  [[nodiscard]] bool occupied() const { return phase != Phase::kFree && phase != Phase::kGone; }
  // Whether its task has neither been parked nor gone elsewhere.
  [[nodiscard]] bool is_resident() const { return occupied() && !released && !moved; }
};

// Reasons to wake a waiter, as futex bits.
inline constexpr std::uint32_t kBubbleBegan = 1;
inline constexpr std::uint32_t kBubbleEnded = 2;
inline constexpr std::uint32_t kOrders = 4;
constexpr std::uint32_t turn_of(int slot) { return 8U << slot; }

struct Board {
  std::uint64_t version;
  StageInfo info;
  std::atomic<std::uint32_t> signal;  // The futex word; it changes whenever someone is woken.

  std::atomic<std::uint32_t> awaited;  // Every reason that someone may be waiting for.

  // From the stage.

  Published<Bubble> bubble;
  std::atomic<double> longest_s;
  std::atomic<double> drain_s;  // How early to freeze a gated task, for its queued work to end in time.
  std::atomic<bool> suspended;
  std::atomic<bool> ended;
  std::atomic<int> label_count;
  Published<StepTimes> step_times;
  Published<Span, 256> past_bubbles;

  // From whoever holds the turn.
  std::atomic<int> turn;  // Zero if free, else the holder's slot plus one; negated if its keeper holds it.
  std::atomic<double> harvested_s;
  std::atomic<double> overrun_s;
  std::atomic<std::uint64_t> overruns;
  std::atomic<std::uint64_t> unmetered_bubble;  // The last one in which a process was frozen in mid-work.
  Published<Span> current_work;
  Published<Span, 512> past_work;

  // From the manager.
  std::atomic<double> caution;
  std::atomic<bool> held;
  Published<Ledger> ledger;

  Slot slots[kSlots];
  Label labels[kLabels];

  // Keeps anyone from going to sleep on older news. Returns whether wake() may still have sleepers to wake.
  bool announce(std::uint32_t reasons);
  void wake(std::uint32_t reasons);

  // Returns at once if `signal` is no longer `seen`, and early on a Unix signal.
  void wait(std::uint32_t seen, std::uint32_t reasons, double until_s);

  [[nodiscard]] Terms terms() const;
  // Empty while no side work may start.
  [[nodiscard]] std::optional<Offer> offer(double now_s) const;
  // When the open bubble will have lasted so much longer than expected that it is offered again.
  [[nodiscard]] double overdue_s(const Bubble& now) const;
  [[nodiscard]] Need gated_need() const;
  [[nodiscard]] std::optional<int> next_in_turn(double now_s) const;
  // Adds to the totals and the timeline. Only the holder of the turn calls it.
  void record_work(Slot& slot, double start_s, double end_s, double in_bubbles_s);
  void release_turn_of(int slot);
  // One of the contract's five states.
  [[nodiscard]] const char* state_of(int slot) const;
};

// A board, mapped into this process.
class SharedBoard {
 public:
  // Both throw Error: if the system has no memory to give, or if `file` is not a board of this version.
  SharedBoard();
  explicit SharedBoard(Descriptor file);
  SharedBoard(const SharedBoard&) = delete;
  SharedBoard& operator=(const SharedBoard&) = delete;
  ~SharedBoard();

  static bool is_board(int file);

  Board& operator*() const { return *board_; }
  Board* operator->() const { return board_; }
  [[nodiscard]] int file() const { return file_.get(); }

 private:
  void map();

  Descriptor file_;
  Board* board_ = nullptr;
};

// What a keeper tells its task: the keeper's process id, and the task's own folder.
inline constexpr const char* kKeeperVariable = "MILLRACE_TASK_KEEPER";
inline constexpr const char* kFolderVariable = "MILLRACE_TASK_DIR";
inline constexpr int kBoardDescriptor = 3;

// Seconds that a thread has spent ready to run but waiting for a core, from its open /proc schedstat file.
double queued_seconds(const Descriptor& schedstat);

}  // namespace millrace::harvest
