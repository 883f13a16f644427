#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harvest/policy/admission.h"

// Where a task should live, and which must leave when memory runs short.
namespace millrace::harvest {

using TaskId = std::int64_t;

// A task that is placed on a stage.
struct Resident {
  TaskId id = 0;
  int priority = 0;
  double memory_bytes = 0;
};

struct BubbleShape {
  double length_s = 0;
  double per_s = 0;  // How many times a second the bubble recurs.
  bool open_ended = false;
};

// A stage, as placement sees it.
struct Site {
  int index = 0;
  std::string gpu;     // The stage's GPU; empty on any other kind of device.
  std::string closed;  // Why the stage takes no task now; empty if it takes tasks.
  int capacity = 1;
  double free_bytes = 0;  // The memory that the stage can lend, less what its residents hold.
  Terms terms;
  std::vector<BubbleShape> bubbles;  // The stage's recurring bubbles; empty until some have been seen.
  std::vector<Resident> residents;
};

// What a task asks of the stage that it is placed on.
struct Request {
  int priority = 0;
  double memory_bytes = 0;  // Zero if unknown.
  double step_s = 0;        // Zero if unknown, or if the task can be stopped at any moment.
  // Whether `step_s` comes from another run of the command, and so only guides the choice.
  bool step_is_hint = false;
  std::optional<int> stage;
  // If this is set, the task is parked and can go on only at a site with the same `gpu`.
  std::optional<std::string> gpu;
};

struct Placement {
  std::optional<std::size_t> site;
  std::vector<TaskId> evict;  // Tasks of lower priority that must leave the site first.
  std::string reason;         // Why the task cannot start at once.
};

// The share of the site's time that whole steps of this length could fill.
double usable_share(const Site& site, double step_s);
// Whether a step of this length fits the site's bubbles. On a CPU any step does, since one that is too long
// can be frozen at once.
bool step_fits(const Site& site, double step_s);

// Chooses among the sites that can take the task: first by the fewest tasks of its priority or above, then by
// the most usable bubble time. A task of unknown size goes where the most memory is free.
Placement place(const Request& request, const std::vector<Site>& sites);

// The residents to evict to give back `bytes`: lowest priority first, and the largest among equals.
std::vector<TaskId> shed(std::vector<Resident> residents, double bytes);

// What a device can lend: its memory less the recent peak of everything but side tasks, less headroom.
class MemoryForecast {
 public:
  static constexpr double kHeadroom = 0.05;  // The share of the device's memory that is never lent.
  static constexpr double kPeriodS = 300;    // A peak is remembered for one to two such periods.

  void observe(double now_s, double total_bytes, double others_bytes);
  [[nodiscard]] double lendable_bytes() const;

 private:
  double total_bytes_ = 0;
  double peak_bytes_ = 0;
  double earlier_peak_bytes_ = 0;
  double period_end_s_ = 0;
};

}  // namespace millrace::harvest
