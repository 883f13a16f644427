#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

// A plan for people to read.
namespace millrace::plan {

struct Baseline {
  std::string name;
  Outcome outcome;
};

// Plans the problem with the placement of each system that the Helix paper compares itself with.
std::vector<Baseline> make_baselines(const Problem& problem, std::uint64_t seed);

std::string plan_to_text(const Problem& problem, const Plan& plan);

// A document for report::page().
Json plan_to_document(const Problem& problem, const Plan& plan, const std::vector<Baseline>& baselines);

}  // namespace millrace::plan
