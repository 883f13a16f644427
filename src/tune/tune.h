#pragma once

#include <vector>

#include "plan/plan.h"
#include "sim/traces.h"

// The planner's estimate proposes; the simulator, which runs the server's own scheduler, decides.
namespace millrace::tune {

// Like plan::make_plan(). For the throughput objective it spends part of the time limit simulating the best
// candidates under saturating load, and returns the one that serves most. `lengths` may be empty.
plan::Outcome best_plan(const plan::Problem& problem, const plan::Options& options,
                        const std::vector<sim::Lengths>& lengths);

// Replaces the plan's estimated throughput with a simulated one. False, changing nothing, if its costs are
// not known or the simulation would pass the time limit.
bool check_by_simulation(const plan::Problem& problem, plan::Plan& plan,
                         const std::vector<sim::Lengths>& lengths, std::uint64_t seed, double time_limit_s);

}  // namespace millrace::tune
