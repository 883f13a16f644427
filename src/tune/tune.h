#pragma once

#include <vector>

#include "plan/plan.h"

// Chooses among plans. The planner's estimate proposes candidates, and the simulator, which runs the server's
// own scheduler, decides between them.
namespace millrace::tune {

// A plan with this share of the best throughput may be chosen for its speed with one stream.
inline constexpr double kNearBestThroughput = 0.8;

inline constexpr int kAnyGroups = 0;
inline constexpr int kNoGroups = 1;

struct Options {
  plan::Options search;
  // kAnyGroups, kNoGroups, or the number of members that every group must have where that is possible.
  int group_size = kAnyGroups;
  bool simulates = true;
  int users = 0;  // If above 0, the plan is the best for this many requests at once, whatever the objective.
  std::vector<plan::Lengths> lengths;  // May be empty.
};

// Like plan::make_plan(), and it also chooses the groups. Unless it plans for one stream alone, it spends
// part of the time limit simulating the best candidates under saturating load.
plan::Outcome best_plan(const plan::Problem& problem, const Options& options);

// Adds what `users` would get to the plan's prediction, if it has one.
void simulate_users(const plan::Problem& problem, plan::Plan& plan, const std::vector<plan::Lengths>& lengths,
                    std::uint64_t seed, int users);

// Replaces the plan's estimated throughput with a simulated one. Returns false, changing nothing, if the
// plan's costs are not known or the simulation would pass the time limit.
bool check_by_simulation(const plan::Problem& problem, plan::Plan& plan,
                         const std::vector<plan::Lengths>& lengths, std::uint64_t seed, double time_limit_s);

}  // namespace millrace::tune
