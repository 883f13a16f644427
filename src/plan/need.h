#pragma once

#include <cstdint>
#include <vector>

#include "plan/problem.h"

namespace millrace::plan {

// One model's part of one machine's time and memory.
struct Allotment {
  double time = 0;  // The share of the machine that the model can count on. It may use what others leave.
  std::uint64_t memory_bytes = 0;

  bool operator==(const Allotment&) const = default;
};

// What one model asks of a pool. The vectors are by machine.
struct Need {
  // The seconds that a batch would take through all the model's layers on each machine, by the batch's
  // decodes, with prompts in step. A curve is empty if the machine cannot be used.
  std::vector<cluster::Curve> batch_s;
  std::uint64_t least_bytes = 0;
  std::uint64_t request_bytes = 0;  // The cache bytes for each running request after the first.
  // The bytes lost on each machine that the model uses, since layers come whole.
  std::uint64_t wasted_bytes = 0;
  double demand = 1;               // Decode tokens/s. Only the ratios between models matter.
  std::vector<Allotment> current;  // The allotments that the model has now. May be empty.

  // The decode tokens/s that all of the machine would add, if KV room were no limit.
  [[nodiscard]] double worth(std::size_t machine) const;
  // The memory that `own` has beyond what the model needs. Negative if the model does not fit.
  [[nodiscard]] double spare_bytes(const std::vector<Allotment>& own) const;
  // The decode tokens/s of one pipeline through the allotments `own`. The estimate takes microseconds, since
  // it lets layers be cut anywhere and leaves out the links.
  [[nodiscard]] double throughput(const std::vector<Allotment>& own) const;
};

Need need_of(const Problem& problem);

}  // namespace millrace::plan
