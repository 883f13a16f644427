#pragma once

#include <vector>

#include "plan/annealing.h"
#include "plan/costs.h"

namespace millrace::plan {

// A machine, and how many layers it takes from the earliest one where flow is waiting.
struct Gene {
  int machine = 0;
  int layers = 0;
};
using Genome = std::vector<Gene>;

// The layer count with which a machine adds most to the area bound for `target`.
int best_layer_count(const Costs& costs, int machine, double target);

// Beam search for an order of machines that carries the flow `target` if no link holds it back. Returns an
// empty genome if none is found. The machines have only so much more area (layers times flow) than the target
// needs, so the search keeps the `width` partial orders that have wasted the least area for how far they have
// come.
Genome pack_by_beam(const Costs& costs, double target, bool overlap, int width, const Deadline& deadline);

}  // namespace millrace::plan
