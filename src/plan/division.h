#pragma once

#include <cstdint>
#include <vector>

#include "plan/need.h"

// Several models on one pool. Each gets a part of some machines, and is then planned on those parts alone.
namespace millrace::plan {

// Divides the pool, and returns allotments indexed by model and then by machine. The division serves an equal
// multiple of each model's demand, from the machines that suit that model best by their speed and KV room,
// and shares few machines. If memory is short, the earlier models have the first call on it. The current
// allotments stand unless they no longer fit, leave a machine unused, or are clearly worse. Unless it
// `anneals`, it goes by speed alone, and takes microseconds.
std::vector<std::vector<Allotment>> divide(const std::vector<std::uint64_t>& memory,
                                           const std::vector<Need>& needs, bool anneals = true);

// The problem as one model sees it: with only its memory, and machines that are slower by their other work.
Problem allotted(Problem problem, const std::vector<Allotment>& allotments);

}  // namespace millrace::plan
