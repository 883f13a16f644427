#pragma once

#include <optional>
#include <span>

#include "harvest/policy/history.h"

// Which side task, if any, may start a step now. Every task of a stage evaluates this for itself from shared
// memory, so no manager stands between a bubble's start and the first step.
namespace millrace::harvest {

// What a stage allows, in any of its bubbles.
struct Terms {
  bool preemptive = false;  // On a CPU, the kernel takes the core back as soon as the stage needs it.
  double latency_budget_s = 0;
  double longest_s = 0;  // The forecast length of the stage's longest recurring bubble.
};

// An open-ended bubble can end at any moment. A step that cannot be preempted may take this share of the time
// that the bubble has lasted, so whatever ends it waits little beside the quiet that came before.
inline constexpr double kIdleShare = 0.01;

// The bubble that is open now.
struct Offer {
  bool open_ended = false;
  double remaining_s = 0;
};

// How much bubble time a task needs for its next step.
struct Need {
  double step_s = 0;
  bool trial = false;  // The length is not known yet, so the work waits for the start of a long bubble.
};

struct Candidate {
  int slot = 0;
  int rank = 0;  // The candidate with the lower rank goes first.
  Need need;
};

// Whether a step is so short that it may start at any moment of a bubble.
bool harmless(const Terms& terms, double step_s);
bool fits(const Terms& terms, const Offer& offer, const Need& need);

// The slot of the best-ranked candidate that fits, so a short task gets the tail that a long one leaves.
// Trials go first: behind a task that fills every long bubble, they would never be measured.
std::optional<int> choose(const Terms& terms, const Offer& offer, std::span<const Candidate> candidates);

// A task's step time, and its record of outstaying bubbles.
class StepProfile {
 public:
  static constexpr int kStrikeLimit = 3;

  // `outstayed` is for a step that was stopped after running well past the time that it was offered.
  void observe(double seconds, bool outstayed);

  [[nodiscard]] Need need(const Terms& terms) const;
  // Zero until a step after the first, which pays for warming up, has been timed.
  [[nodiscard]] double typical_s() const { return steps_ < 2 ? 0 : lengths_.quantile(0.5); }
  [[nodiscard]] bool repeat_offender() const { return strikes_ > kStrikeLimit - 1; }

 private:
  History lengths_;
  std::uint64_t steps_ = 0;
  double strikes_ = 0;
};

}  // namespace millrace::harvest
