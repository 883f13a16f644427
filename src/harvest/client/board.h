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

// A stage's description, which is written once, before the board is shared.
struct StageInfo {
  Text<64> id;  // An id that is unique on this host, for all time.
  Text<96> job;
  Text<64> device;
  Text<64> device_id;  // An id that all stages on one device share: "cpu", a GPU's UUID, or "emulated:NAME".
  DeviceKind kind;
  int ordinal;  // The GPU's CUDA device number in the stage's process.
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
  // Whether the bubble is withheld from side work, to see how long it lasts without any.
  bool withheld = false;

  // Reads the bubble clock, which runs only while a bubble is open.
  [[nodiscard]] double clock_s(double now_s) const {
    return closed_total_s + (open ? std::max(0.0, now_s - start_s) : 0);
  }
};

// The statistics and the forecast of all bubbles that have one label.
struct Label {
  Text<48> name;
  std::atomic<std::uint64_t> count;
  std::atomic<double> total_s;
  std::atomic<double> expected_s;
  std::atomic<bool> recurring;  // False once bubbles with this label have stopped appearing.
  std::atomic<bool> open_ended;
  // The manager's latest reading of free memory during a bubble with this label.
  std::atomic<double> free_bytes;
};

// An interval of the stage's timeline: a bubble or a stretch of side work.
struct Span {
  double start_s = 0;
  double end_s = 0;
  std::int64_t owner = 0;  // The label's index for a bubble, or the task's id for side work.
};

// The lengths of training steps without side work and with it.
struct StepTimes {
  Moments alone;
  Moments harvested;
};

// The governor's accounts, kept here so that a new manager carries on from them.
struct Ledger {
  double charged_overrun_s = 0;  // How much of Board::overrun_s has been accounted for.
  double delay_s = 0;
  double held_s = 0;
  Moments delay_share;  // The share of time lost to side work, sampled once in each window of a few seconds.
};

// An init, a step or a hook that is under way.
struct Work {
  std::uint64_t number = 0;  // The work's serial number, or zero if no work is under way.
  double start_s = 0;
  double start_clock_s = 0;
  double start_frozen_s = 0;
  double start_queued_s = 0;
};

// Where the task in a slot is in its life.
enum class Phase : std::uint32_t {
  kFree,
  kStarting,  // The process has not called run().
  kCreating,
  kCreated,
  kPaused,
  kRunning,
  kSaving,  // The task is saving before it is parked.
  kParked,
  kMoving,  // The task was on another slot, and has not yet found this one.
  kFinished,
  kLeaving,  // The task was told to leave, and is saving or stopping.
  kGone,
};

// What a task is told to do. A parked task is frozen with its state, and a task that is to end may save
// first.
enum class Order : std::uint32_t { kRun, kPark, kEnd, kCancel, kKill };

// One task's place on a board.
struct Slot {
  // The manager writes these fields.
  std::int64_t task;
  Text<64> name;
  bool imperative;
  double grace_s;
  int keeper;
  std::atomic<bool> offered;  // True until the keeper has taken the slot.
  std::atomic<int> rank;
  std::atomic<Order> order;
  // The task writes these fields.
  std::atomic<Phase> phase;
  std::atomic<int> pid;
  std::atomic<std::uint64_t> steps;
  std::atomic<double> typical_step_s;
  std::atomic<double> worked_s;
  std::atomic<bool> too_slow;  // The task's steps do not fit the bubbles, so the keeper takes turns for it.
  Published<Need> need;
  Published<Work> work;
  // The keeper writes these fields.
  std::atomic<int> process_group;       // The process group of the task's command.
  std::atomic<bool> gated;              // The keeper takes turns for the task, by freezing and thawing it.
  std::atomic<std::uint64_t> confined;  // The number of the last Work that outstayed its grace period.
  std::atomic<bool> released;           // The task is parked, and holds no GPU memory.
  std::atomic<bool> moved;              // The task's keeper has a newer slot.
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

  // The stage writes these fields.

  Published<Bubble> bubble;
  std::atomic<double> longest_s;
  std::atomic<double> drain_s;  // How early to freeze a gated task, for its queued work to end in time.
  std::atomic<bool> suspended;
  std::atomic<bool> ended;
  std::atomic<int> label_count;
  Published<StepTimes> step_times;
  Published<Span, 256> past_bubbles;

  // Whoever holds the turn, which is the right to run side work, writes these fields.
  std::atomic<int> turn;  // Zero if free, else the holder's slot plus one; negated if its keeper holds it.
  std::atomic<double> harvested_s;
  std::atomic<double> overrun_s;
  std::atomic<std::uint64_t> overruns;
  // The number of the last bubble in which a process was frozen in mid-work.
  std::atomic<std::uint64_t> unmetered_bubble;
  Published<Span> current_work;
  Published<Span, 512> past_work;

  // The manager writes these fields.
  std::atomic<double> caution;
  std::atomic<bool> held;
  Published<Ledger> ledger;

  Slot slots[kSlots];
  Label labels[kLabels];

  // Changes `signal`, so that no waiter goes to sleep on older news. Returns whether wake() may still have
  // sleepers to wake.
  bool announce(std::uint32_t reasons);
  void wake(std::uint32_t reasons);

  // Returns at once if `signal` is no longer `seen`, and early on a Unix signal.
  void wait(std::uint32_t seen, std::uint32_t reasons, double until_s);

  [[nodiscard]] Terms terms() const;
  // Returns what the open bubble offers, or nothing while no side work may start.
  [[nodiscard]] std::optional<Offer> offer(double now_s) const;
  // When the open bubble will have lasted so much longer than expected that it is offered again.
  [[nodiscard]] double overdue_s(const Bubble& now) const;
  [[nodiscard]] Need gated_need() const;
  [[nodiscard]] std::optional<int> next_in_turn(double now_s) const;
  // Adds to the totals and the timeline. Only the holder of the turn calls it.
  void record_work(Slot& slot, double start_s, double end_s, double in_bubbles_s);
  void release_turn_of(int slot);
  // Returns the slot's state as a name from the state diagram in <millrace/task.h>.
  [[nodiscard]] const char* state_of(int slot) const;
};

// A board, mapped into this process.
class SharedBoard {
 public:
  // Both constructors throw Error: the first if the system has no memory to give, and the second if `file` is
  // not a board of this version.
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

// The environment variables in which a keeper gives its task the keeper's process id and the task's own
// folder.
inline constexpr const char* kKeeperVariable = "MILLRACE_TASK_KEEPER";
inline constexpr const char* kFolderVariable = "MILLRACE_TASK_DIR";
inline constexpr int kBoardDescriptor = 3;

// Seconds that a thread has spent ready to run but waiting for a core, from its open /proc schedstat file.
double queued_seconds(const Descriptor& schedstat);

}  // namespace millrace::harvest
