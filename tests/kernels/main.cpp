// Checks the set of kernels that CHECKED_KERNELS names or, without it, each that this processor runs.
#include "check.h"
#include "engine/cpu/choice.h"

int main() {
  using namespace millrace::engine::cpu;
#ifdef CHECKED_KERNELS
  const std::vector<NamedKernels> sets{{"", &CHECKED_KERNELS}};
#else
  const std::vector<NamedKernels> sets = usable_kernels();
#endif
  int failed = 0;
  for (const NamedKernels& set : sets) {
    if (set.kernels == nullptr) continue;
    testing::Check check{*set.kernels};
    for (const auto part :
         {testing::check_products, testing::check_rows, testing::check_attention, testing::check_recurrence})
      part(check);
    std::cout << std::format("{}: {} of {} checks pass\n", set.kernels->name, check.made - check.failed,
                             check.made);
    failed += check.failed;
  }
  return failed == 0 ? 0 : 1;
}
