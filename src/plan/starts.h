#pragma once

#include <vector>

#include "plan/annealing.h"
#include "plan/pipeline.h"

namespace millrace::plan {

// A point in the search over pipelines. `pipelines[0]` is not a real pipeline: it keeps the machines that are
// not in use.
struct Arrangement {
  std::vector<Pipeline> pipelines{1};

  [[nodiscard]] double score() const;
  [[nodiscard]] Layout layout(int machines) const;
};

// Simple arrangements for the search to start from, best first. Empty if none holds the model.
std::vector<Arrangement> starting_points(const Costs& costs, const Options& options,
                                         const Deadline& deadline);

}  // namespace millrace::plan
