#include "check.h"

namespace millrace::engine::cpu::testing {
namespace {

constexpr int kTokens = 21;

TokenRows rows_from(std::vector<float>& values, int token) {
  return {&values[token * values.size() / kTokens], values.size() / kTokens};
}

void check_delta_rule(Check& check, int size, bool decay_by_key) {
  const std::size_t all = std::size_t{kTokens} * size;
  std::vector<float> queries = check.values(all);
  std::vector<float> keys = check.values(all, 1 / std::sqrt(size));
  std::vector<float> values = check.values(all);
  std::vector<float> logs = check.values(decay_by_key ? all : kTokens, 0.2);
  std::vector<float> rates = check.values(kTokens);

  std::vector<double> expected(all);
  for (int j = 0; j < size; ++j) {
    std::vector<double> state(size);
    for (int t = 0; t < kTokens; ++t) {
      double change = values[t * size + j];
      for (int i = 0; i < size; ++i)
        change -= (state[i] *= std::exp(logs[decay_by_key ? t * size + i : t])) * keys[t * size + i];
      for (int i = 0; i < size; ++i)
        expected[t * size + j] +=
            (state[i] += change * rates[t] * keys[t * size + i]) * queries[t * size + i] / std::sqrt(size);
    }
  }

  for (const int together : {1, 2, 9, kTokens}) {
    std::vector<float> out(all);
    std::vector<float> state(static_cast<std::size_t>(size) * size);
    for (int first = 0; first < kTokens; first += together) {
      const std::vector<float> copy = state;
      check.kernels.delta_rule({rows_from(queries, first), rows_from(keys, first), rows_from(values, first),
                                rows_from(logs, first), rows_from(rates, first), rows_from(out, first),
                                together == 9 ? copy.data() : state.data(), state.data(), size,
                                std::min(together, kTokens - first), decay_by_key});
    }
    // After the first, the results must be the same to the last bit.
    check.expect(std::format("delta rule of {}, {} together", size, together), out, expected,
                 together == 1 ? 1e-5 : 0);
    expected.assign(out.begin(), out.end());
  }
}

void check_convolution(Check& check, int channels, int taps, bool plain) {
  const std::vector<float> weights = check.values(static_cast<std::size_t>(channels) * taps);
  const std::vector<float> history = check.values(static_cast<std::size_t>(channels) * (taps - 1));
  const std::vector<float> bias = check.values(channels);
  std::vector<float> in = check.values(std::size_t{kTokens} * channels);
  std::vector<double> expected(in.size());
  for (int i = 0; i < kTokens * channels; ++i) {
    const int c = i % channels;
    double sum = plain ? 0 : bias[c];
    for (int tap = 0, time = i / channels; tap < taps; ++tap, ++time)
      sum += weights[c * taps + tap] *
             (time < taps - 1 ? history[c * (taps - 1) + time] : in[(time - taps + 1) * channels + c]);
    expected[i] = plain ? sum : sum / (1 + std::exp(-sum));
  }
  std::vector<float> out(in.size());
  check.kernels.convolve({weights.data(), history.data(), plain ? nullptr : bias.data(), rows_from(in, 0),
                          rows_from(out, 0), channels, taps, kTokens, !plain});
  check.expect(std::format("convolution of {} channels with {} taps", channels, taps), out, expected, 2e-6);
}

}  // namespace

void check_recurrence(Check& check) {
  for (const bool option : {false, true}) {
    for (const int size : {kGroup, 96, kMostDeltaSize}) check_delta_rule(check, size, option);
    for (const int channels : {1, 37, kConvolutionChannels}) {
      for (const int taps : {2, 4, kMostTaps}) check_convolution(check, channels, taps, option);
    }
  }
}

}  // namespace millrace::engine::cpu::testing
