#pragma once

#include <vector>

#include "plan/annealing.h"
#include "plan/costs.h"
#include "plan/layout.h"

namespace millrace::plan {

// The plain layouts that someone would draw for machines in regions: a chain in each region, and one chain
// through them all that crosses only on fast links. There are none where no link is slower than `bound`.
std::vector<Layout> regional_chains(const Costs& costs, double bound, const Deadline& deadline);

}  // namespace millrace::plan
