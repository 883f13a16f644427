#include <algorithm>
#include <numbers>
#include <numeric>

#include "check.h"

namespace millrace::engine::cpu::testing {
namespace {

constexpr double kTolerance = 2e-6;

double plain_gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

void check_size(Check& check, int size) {
  const Kernels& kernels = check.kernels;
  const std::vector<float> x = check.values(size, 10);
  const std::vector<float> y = check.values(size, 10);
  const std::vector<float> terms = check.values(std::size_t{3} * size);
  std::vector<float> out(size + 1);  // The last must stay 0.
  const auto expect = [&](const std::string& name, const auto& value) {
    std::vector<double> expected(out.size());
    for (int i = 0; i < size; ++i) expected[i] = value(i);
    check.expect(std::format("{} of {}", name, size), out, expected, kTolerance);
  };

  for (const bool centred : {false, true}) {
    const double mean = centred ? std::accumulate(x.begin(), x.end(), 0.0) / size : 0;
    double squares = 0;
    for (const float value : x) squares += (value - mean) * (value - mean) / size;
    kernels.normalise({y.data(), centred ? terms.data() : nullptr, 0.5F, centred}, x.data(), out.data(),
                      size);
    expect("norm",
           [&](int i) { return (x[i] - mean) / std::sqrt(squares + 0.5) * y[i] + (centred ? terms[i] : 0); });
  }
  kernels.gelu(x.data(), out.data(), size);
  expect("GELU", [&](int i) { return plain_gelu(x[i]); });
  kernels.gate({Gating::Kind::kGelu}, x.data(), y.data(), out.data(), size);
  expect("GEGLU", [&](int i) { return plain_gelu(x[i]) * y[i]; });
  kernels.gate({Gating::Kind::kSilu}, x.data(), y.data(), out.data(), size);
  expect("SwiGLU", [&](int i) { return x[i] / (1 + std::exp(-1.0 * x[i])) * y[i]; });
  kernels.gate({Gating::Kind::kClamped, 1.75F, 7}, x.data(), y.data(), out.data(), size);
  expect("clamped SwiGLU", [&](int i) {
    const double gate = std::min(x[i], 7.0F);
    return gate / (1 + std::exp(-1.75 * gate)) * (std::clamp(y[i], -7.0F, 7.0F) + 1);
  });
  kernels.weigh(terms.data(), x.data(), 3, out.data(), size);
  expect("sum of experts",
         [&](int i) { return x[0] * terms[i] + x[1] * terms[size + i] + x[2] * terms[2 * size + i]; });

  const int pairs = size / 3;
  for (const bool halves : {false, true}) {
    kernels.rotate({terms.data(), 2 * pairs, halves}, x.data(), out.data(), size);
    expect("rotation", [&](int i) -> double {
      if (i >= 2 * pairs) return x[i];
      const int pair = halves ? i % pairs : i / 2;
      const double first = x[halves ? pair : 2 * pair];
      const double second = x[halves ? pairs + pair : 2 * pair + 1];
      const bool is_first = halves ? i < pairs : i % 2 == 0;
      return is_first ? first * terms[pair] - second * terms[pairs + pair]
                      : first * terms[pairs + pair] + second * terms[pair];
    });
  }
}

}  // namespace

void check_rows(Check& check) {
  for (const int size : {7, 16, 33, 250}) check_size(check, size);
}

}  // namespace millrace::engine::cpu::testing
