#pragma once

#include <cstdint>
#include <vector>

#include "plan/problem.h"

namespace millrace::plan {

struct Allotment {
  double time = 0;  // The share of the machine that the model can count on. It may use what others leave.
  std::uint64_t memory_bytes = 0;

  bool operator==(const Allotment&) const = default;
};

// What one model asks of a pool. The vectors are by machine.
struct Need {
  // What all its layers would take there, by a batch's decodes, with prompts in step. Empty if it cannot be
  // used.
  std::vector<cluster::Curve> batch_s;
  std::uint64_t least_bytes = 0;
  std::uint64_t request_bytes = 0;  // Of cache, for each running request after the first.
  std::uint64_t wasted_bytes = 0;   // On each of its machines, since layers come whole.
  double demand = 1;                // Decode tokens/s. Only the ratios between models matter.
  std::vector<Allotment> current;   // May be empty.

  // The decode tokens/s that all of the machine would add, if KV room were no limit.
  [[nodiscard]] double worth(std::size_t machine) const;
  [[nodiscard]] double spare_bytes(const std::vector<Allotment>& own) const;  // Below 0 if it does not fit.
  // Decode tokens/s from one pipeline through these parts. It takes microseconds, since it lets layers be cut
  // anywhere and leaves out the links.
  [[nodiscard]] double throughput(const std::vector<Allotment>& own) const;
};

Need need_of(const Problem& problem);

}  // namespace millrace::plan
