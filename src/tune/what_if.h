#pragma once

#include "tune/tune.h"

namespace millrace::tune {

// A change to the cluster, and the multiples of today's best figures that it would give.
struct Upgrade {
  std::string change;
  double throughput = 0;
  double one_stream = 0;
};

// One more machine of each type, beside one that is there, and faster links. These are estimates, not
// simulations. There are none for a large cluster, where one machine changes little.
std::vector<Upgrade> weigh_upgrades(const plan::Problem& problem, Options options);

}  // namespace millrace::tune
