#pragma once

#include <vector>

#include "base/files.h"
#include "base/types.h"
#include "plan/problem.h"

namespace millrace::plan {

// The layers that one machine holds, and the pipeline and group that it belongs to.
struct Placement {
  LayerRange layers;  // Empty: the machine is not used.
  int pipeline = 0;   // A request stays among machines that have the same number.
  // Machines with the same number above 0 hold the same layers as one stage, each in proportion to its share.
  // The first of them leads.
  int group = 0;
  int share = 1;
  bool operator==(const Placement&) const = default;
};

// One placement for each machine, in the cluster's order.
using Layout = std::vector<Placement>;

// Reads Millrace's plan JSON, or Helix's layout if the name ends in .ini. Machines are matched by name, and
// one that the file leaves out is unused. Throws InputError for an unknown machine or a layer that nobody
// holds.
Layout read_layout(const fs::path& path, const Problem& problem);

}  // namespace millrace::plan
