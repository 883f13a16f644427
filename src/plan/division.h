#pragma once

#include <cstdint>
#include <vector>

#include "plan/problem.h"

// Several models on one pool. Each gets a part of some machines, and is then planned on those parts alone.
namespace millrace::plan {

struct Allotment {
  double time = 0;  // The share of the machine that the model can count on. It may use what others leave.
  std::uint64_t memory_bytes = 0;

  bool operator==(const Allotment&) const = default;
};

// What one model asks of the pool. The vectors are by machine.
struct Need {
  std::vector<double> worth;  // The tokens/s that all of the machine would add; 0 if it cannot be used.
  std::uint64_t least_bytes = 0;
  std::uint64_t wasted_bytes = 0;  // On each of its machines, since layers come whole.
  double demand = 1;               // Tokens/s. Only the ratios between models matter.
  std::vector<Allotment> current;  // May be empty.
};

Need need_of(const Problem& problem);

// By model and machine. It serves an equal multiple of each model's demand, from the machines that suit that
// model best, and shares few of them. If memory is short, the earlier models have the first call on it. The
// current allotments stand unless they no longer fit, leave a machine unused, or are clearly worse.
std::vector<std::vector<Allotment>> divide(const std::vector<std::uint64_t>& memory,
                                           const std::vector<Need>& needs);

// The problem as one model sees it: with only its memory, and machines that are slower by their other work.
Problem allotted(Problem problem, const std::vector<Allotment>& allotments);

}  // namespace millrace::plan
