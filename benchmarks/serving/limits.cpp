// Usage: limits THREADS
// Prints, as JSON, the most that so many threads can do in a second: bytes read from main memory, and
// products of bytes and of floats that are added up in registers. It is compiled for this processor.
#include <sys/mman.h>

#include <algorithm>
#include <format>
#include <iostream>
#include <thread>
#include <vector>

#include "base/system.h"
#include "engine/cpu/byte_products.h"

namespace millrace::engine::cpu {
namespace {

constexpr std::size_t kBytes = std::size_t{1} << 29;
constexpr int kSums = 12;
constexpr int kSteps = 4'000'000;

// The best of some rounds.
template <typename Work>
double rate(int threads, double amount, const Work& work) {
  double best = 0;
  for (int round = 0; round < 8; ++round) {
    const double start = monotonic_seconds();
    std::vector<std::jthread> running;
    running.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
    running.clear();
    best = std::max(best, threads * amount / (monotonic_seconds() - start));
  }
  return best;
}

// Processors differ in how many runs of memory they fetch best at once, and from how far ahead.
double bytes_read(int threads) {
  void* memory = mmap(nullptr, 2 * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  const std::size_t share = kBytes / threads;
  double best = 0;
  for (const std::size_t runs : {1, 2, 4, 8}) {
    for (const std::size_t ahead : {0, 1024, 4096}) {
      best = std::max(best, rate(threads, static_cast<double>(share), [=](int thread) {
                        const char* first = static_cast<const char*>(memory) + thread * share;
                        const std::size_t length = share / runs - 4160;
                        std::uint64_t sum = 0;
                        for (std::size_t at = 0; at < length; at += kLineBytes) {
                          for (const char* line = first + at; line < first + runs * length; line += length) {
                            if (ahead > 0) __builtin_prefetch(line + ahead);
                            sum += load<std::uint64_t>(line);
                          }
                        }
                        asm volatile("" : : "r"(sum));
                      }));
    }
  }
  return best;
}

template <typename Vector, typename Step>
void add_up(const Step& step) {
  Vector sums[kSums] = {};
  Vector factor{};
  for (int i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
    for (Vector& sum : sums) {
#if defined(__x86_64__)
      asm volatile("" : "+v"(factor), "+v"(sum));
#else
      asm volatile("" : "+w"(factor), "+w"(sum));
#endif
      sum = step(sum, factor);
    }
  }
}

void report(int threads) {
  const double steps = 1.0 * kSteps * kSums * kLanes;
  const double bytes = rate(threads, 4 * steps, [](int) {
    add_up<Ints>([](Ints sum, Ints x) { return add_products<false>(sum, Words(x), x); });
  });
  const double floats = rate(
      threads, steps, [](int) { add_up<Floats>([](Floats sum, Floats x) { return fused(x, x, sum); }); });
  std::cout << std::format(R"({{"bytes_read": {:.4g}, "byte_products": {:.4g}, "float_products": {:.4g}}})",
                           bytes_read(threads), bytes, floats)
            << '\n';
}

}  // namespace
}  // namespace millrace::engine::cpu

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  millrace::engine::cpu::report(std::stoi(argv[1]));
  return 0;
}
