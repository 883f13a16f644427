#include "engine/cpu/choice.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::engine::cpu {

std::vector<NamedKernels> usable_kernels() {
  std::vector<NamedKernels> usable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512vnni")) usable.emplace_back("avx512", &kAvx512Kernels);
    usable.emplace_back("avx512bw", &kAvx512BwKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    unsigned features[4] = {};
    __get_cpuid_count(7, 1, &features[0], &features[1], &features[2], &features[3]);
    if ((features[0] & bit_AVXVNNI) != 0) usable.emplace_back("avxvnni", &kAvxVnniKernels);
    usable.emplace_back("avx2", &kAvx2Kernels);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) usable.emplace_back("neon", &kNeonKernels);
#elif defined(__aarch64__)
  usable.emplace_back("neon", &kNeonKernels);  // Every Apple processor has the dot products.
#endif
  usable.emplace_back("portable", &kPortableKernels);
  usable.emplace_back("ggml", nullptr);
  return usable;
}

const Kernels* chosen_kernels() {
  const auto wanted = environment("MILLRACE_KERNELS");
  std::vector<std::string> names;
  for (const auto& [name, kernels] : usable_kernels()) {
    if (!wanted || lower(trim(*wanted)) == name) return kernels;
    names.push_back(name);
  }
  throw InputError("$MILLRACE_KERNELS is '{}'; this processor runs: {}", printable(*wanted),
                   join(names, ", "));
}

}  // namespace millrace::engine::cpu
