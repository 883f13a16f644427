#pragma once

#include <cmath>
#include <format>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "base/random.h"
#include "engine/cpu/kernels.h"

// Each kernel against plain arithmetic in doubles. It needs only ggml's base library, so that it can be built
// for another processor and run under emulation.
namespace millrace::engine::cpu::testing {

struct Check {
  const Kernels& kernels;
  Random random{1};
  int made = 0;
  int failed = 0;

  std::vector<float> values(std::size_t count, double range = 1) {
    std::vector<float> all(count);
    for (float& value : all) value = static_cast<float>((2 * random.uniform() - 1) * range);
    return all;
  }

  // `tolerance` is a share of the largest value expected.
  void expect(const std::string& what, std::span<const float> actual, std::span<const double> expected,
              double tolerance) {
    double largest = 0;
    for (const double value : expected) largest = std::max(largest, std::abs(value));
    ++made;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      if (std::abs(actual[i] - expected[i]) <= tolerance * largest) continue;
      ++failed;
      std::cout << std::format("{}, {}: value {} is {}, not {}\n", kernels.name, what, i, actual[i],
                               expected[i]);
      return;
    }
  }
};

void check_products(Check& check);
void check_rows(Check& check);
void check_attention(Check& check);
void check_recurrence(Check& check);

}  // namespace millrace::engine::cpu::testing
