#pragma once

#include "plan/costs.h"
#include "plan/plan.h"

namespace millrace::plan {

// Everything that a Plan says about a layout. `objective` decides what counts as the bottleneck.
Outcome score(const Costs& costs, const Layout& layout, Objective objective, double flow_bound);

}  // namespace millrace::plan
