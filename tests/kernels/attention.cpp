#include <algorithm>
#include <numeric>

#include "check.h"
#include "engine/cpu/packing.h"

namespace millrace::engine::cpu::testing {
namespace {

constexpr int kHeads = 2;
constexpr int kCells = 211;
constexpr int kQueries = 23;  // The last tokens of the sequence.
constexpr float kScale = 0.3F;

struct Cache {
  std::vector<float> values;  // As they are stored.
  std::vector<std::byte> bytes;
  CacheRows rows;

  Cache(Check& check, ggml_type type, int size) : values(check.values(std::size_t{kCells} * kHeads * size)) {
    bytes.resize(ggml_row_size(type, std::ssize(values)));
    ggml_quantize_chunk(type, values.data(), bytes.data(), 0, 1, std::ssize(values), nullptr);
    if (type != GGML_TYPE_F32)
      ggml_get_type_traits(type)->to_float(bytes.data(), values.data(), std::ssize(values));
    rows = {bytes.data(), ggml_row_size(type, size) * kHeads, ggml_row_size(type, size), size};
  }

  [[nodiscard]] const float* row(int cell, int head) const {
    return &values[(cell * kHeads + head) * rows.size];
  }
};

// With a window come sinks and a cap.
void check_sizes(Check& check, ggml_type type, int key_size, int value_size, int window) {
  const Cache keys(check, type, key_size);
  const Cache values(check, type, value_size);
  const std::vector<float> queries = check.values(std::size_t{kHeads} * kQueries * key_size);
  const std::vector<float> sinks = check.values(kHeads, 3);
  const float cap = window < kCells ? 2 : 0;
  std::vector<std::int32_t> cells(kCells);
  for (int position = 0; position < kCells; ++position) cells[position] = position * 17 % kCells;
  std::vector<float> out(std::size_t{kHeads} * kQueries * value_size);
  const auto query_at = [&](int head, int token) {
    const int end = kCells - kQueries + token + 1;
    const int row = head * kQueries + token;
    return Query{&queries[row * key_size], &out[row * value_size], std::max(0, end - window), end,
                 cap != 0 ? &sinks[head] : nullptr};
  };

  std::vector<double> expected(out.size());
  for (int row = 0; row < kHeads * kQueries; ++row) {
    const Query query = query_at(row / kQueries, row % kQueries);
    const std::span sums(&expected[row * value_size], value_size);
    double total = query.sink != nullptr ? std::exp(*query.sink) : 0;
    for (int position = query.begin; position < query.end; ++position) {
      const double score = kScale * std::inner_product(query.values, query.values + key_size,
                                                       keys.row(cells[position], row / kQueries), 0.0);
      const double weight = std::exp(cap != 0 ? cap * std::tanh(score / cap) : score);
      total += weight;
      for (int i = 0; i < value_size; ++i) sums[i] += weight * values.row(cells[position], row / kQueries)[i];
    }
    for (double& sum : sums) sum /= total;
  }

  std::vector<float> scratch(attention_scratch(key_size, value_size));
  for (const int together : {1, 2, 3, 5, kQueries}) {
    std::ranges::fill(out, NAN);
    for (int first = 0; first < kQueries; first += together) {
      const int count = std::min(together, kQueries - first);
      std::vector<Query> some(std::size_t{kHeads} * count);
      for (int i = 0; i < kHeads * count; ++i) some[i] = query_at(i / count, first + i % count);
      const CachedKv past{
          keys.rows, values.rows, {&cells[some[0].begin], some[0].begin, some.back().end}, kHeads};
      check.kernels.attend(
          {format_of(type).value_or(Format{}), past, {}, kScale, cap, some.data(), count, scratch.data()});
    }
    // After the first, the results must be the same to the last bit.
    check.expect(std::format("attention in {} of {} and {}, window {}, {} together", ggml_type_name(type),
                             key_size, value_size, window, together),
                 out, expected, together == 1 ? 1e-5 : 0);
    expected.assign(out.begin(), out.end());
  }
}

}  // namespace

void check_attention(Check& check) {
  for (const int window : {3, 70, kCells}) {
    for (const ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
      check_sizes(check, type, 64, 64, window);
      check_sizes(check, type, 576, 512, window);  // MLA's.
      if (type != GGML_TYPE_Q8_0) check_sizes(check, type, 10, 50, window);
    }
  }
}

}  // namespace millrace::engine::cpu::testing
