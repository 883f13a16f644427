#pragma once

#include "plan/division.h"
#include "tune/tune.h"

namespace millrace::tune {

// One model's part of a pool, and its plan there.
struct Tenant {
  std::vector<plan::Allotment> allotments;
  plan::Problem problem;
  plan::Outcome outcome;
};

// Divides the cluster that the problems have in common, so that the largest multiple of every demand is
// served.
std::vector<Tenant> plan_together(const std::vector<plan::Problem>& problems,
                                  const std::vector<double>& demands, Options options);

// Whether the cluster can be divided so that every model has the memory that it needs.
bool fit_together(const std::vector<plan::Problem>& problems, const std::vector<double>& demands);

}  // namespace millrace::tune
