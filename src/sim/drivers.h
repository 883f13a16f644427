#pragma once

#include "sim/simulate.h"

// The two event loops behind simulate().
namespace millrace::sim {

Result simulate_millrace(const plan::Problem& problem, const plan::Plan& plan, const Options& options);
Result simulate_helix(const plan::Problem& problem, const plan::Plan& plan, const Options& options);

}  // namespace millrace::sim
