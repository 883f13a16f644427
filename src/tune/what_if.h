#pragma once

#include "tune/tune.h"

namespace millrace::tune {

// A change to the cluster, and what it would give as multiples of the unchanged cluster's best figures.
struct Upgrade {
  std::string change;
  double throughput = 0;
  double one_stream = 0;
};

// Estimates, without simulating, the gain from faster links and from one more machine of each type, placed
// beside an existing one. Returns nothing for a large cluster, where one machine changes little.
std::vector<Upgrade> weigh_upgrades(const plan::Problem& problem, Options options);

}  // namespace millrace::tune
