#include <algorithm>
#include <cstring>
#include <numeric>

#include "check.h"
#include "engine/cpu/packing.h"

namespace millrace::engine::cpu::testing {
namespace {

// Any bytes at all, drawn again until the block's scales are of a usual size. In an even block all codes are
// the same, which with the largest inputs takes the 16-bit sums to their limits.
void draw_block(Check& check, ggml_type type, bool even, std::byte* block, float* weights) {
  const std::size_t bytes = ggml_type_size(type);
  const std::int64_t values = ggml_blck_size(type);
  for (float largest = 0; !(largest > 0.1 && largest < 100);) {
    const auto same = static_cast<std::byte>(check.random.below(2) == 0 ? check.random.below(2) * 255
                                                                        : check.random.below(16) * 17);
    for (std::size_t i = 0; i < bytes; ++i) {
      const bool scale = type == GGML_TYPE_Q2_K || type == GGML_TYPE_Q3_K || type == GGML_TYPE_Q6_K
                             ? i + 4 >= bytes
                             : i < (values > 32 ? 4U : 2U);
      block[i] = even && !scale ? same : static_cast<std::byte>(check.random.next());
    }
    if (type == GGML_TYPE_F32)
      std::memcpy(weights, block, bytes);
    else
      ggml_get_type_traits(type)->to_float(block, weights, values);
    largest = 0;
    for (const float weight : std::span(weights, values))
      largest = std::isfinite(weight) ? std::max(largest, std::abs(weight)) : INFINITY;
  }
}

// Rounds `inputs`, and leaves in them the values that the bytes stand for.
std::vector<RoundedBlock> round_inputs(Check& check, Rounding rounding, std::vector<float>& inputs,
                                       int columns) {
  const int tokens = static_cast<int>(inputs.size()) / columns;
  const std::vector<double> exact(inputs.begin(), inputs.end());
  std::vector<RoundedBlock> blocks;
  for (int column = 0; column < columns; column += kBlock) {
    for (int token = 0; token < tokens; ++token) {
      float* values = &inputs[token * columns + column];
      RoundedBlock& block = blocks.emplace_back();
      check.kernels.round(rounding, values, std::min(kBlock, columns - column), block);
      for (int i = 0; i < std::min(kBlock, columns - column); ++i)
        values[i] = block.scales[i / kGroup] * static_cast<float>(block.values[i]);
    }
  }
  check.expect("rounding", inputs, exact, 1.001 / 127);
  return blocks;
}

void check_matrix(Check& check, ggml_type type, int rows, int columns) {
  constexpr int kTokens = 19;
  PackedMatrix matrix = packed_layout(type, rows, columns, check.kernels.strip_rows).value_or(PackedMatrix{});
  const std::string name = std::format("{} of {} x {}", ggml_type_name(type), rows, columns);
  std::vector<std::byte> packed(bytes_of(matrix));
  matrix.data = packed.data();
  std::vector<float> weights(static_cast<std::size_t>(rows) * columns);
  for (int row = 0; row < rows; ++row) {
    std::vector<std::byte> plain(ggml_row_size(type, columns));
    for (int column = 0; column < columns; column += ggml_blck_size(type))
      draw_block(check, type, row % 2 == 0 && ggml_is_quantized(type), &plain[ggml_row_size(type, column)],
                 &weights[row * columns + column]);
    pack_row(matrix, packed.data(), row, plain.data());
    std::vector<std::byte> again(plain.size());
    unpack_row(matrix, row, again.data());
    check.expect(name + ", unpacked", std::vector{again == plain ? 1.0F : 0}, std::vector{1.0}, 0);
  }

  std::vector<float> inputs = check.values(static_cast<std::size_t>(kTokens) * columns);
  for (int i = 0; i < 5 * columns; ++i)
    inputs[i] = i >= 4 * columns ? 0 : (i / columns >> i % 2 & 1) != 0 ? -1 : 1;
  const Rounding rounding = rounding_for(matrix.format);
  const auto blocks = rounding == Rounding::kNone ? std::vector<RoundedBlock>()
                                                  : round_inputs(check, rounding, inputs, columns);
  const std::vector<float> residual = check.values(static_cast<std::size_t>(kTokens) * rows);
  std::vector<double> expected(residual.begin(), residual.end());
  for (int i = 0; i < kTokens * rows; ++i)
    expected[i] = std::inner_product(&inputs[i / rows * columns], &inputs[i / rows * columns] + columns,
                                     &weights[i % rows * columns], expected[i]);

  std::vector<int> order(kTokens);
  for (int i = 0; i < kTokens; ++i) order[i] = i * 7 % kTokens;
  for (int together = 1; together <= kTokens; ++together) {
    std::vector<float> out(residual.size());
    for (int first = 0; first < kTokens; first += together) {
      const int count = std::min(together, kTokens - first);
      for (int row = 0; row < rows; row += kPanelRows) {
        std::vector<float> sums(static_cast<std::size_t>(count) * kPanelRows);
        const void* input = blocks.empty() ? static_cast<const void*>(inputs.data()) : blocks.data();
        check.kernels.multiply({matrix, &packed[row / kPanelRows * matrix.strip_bytes], nullptr, 0, input,
                                kTokens, &order[first], count, sums.data()});
        check.kernels.place({sums.data(), &order[first], count, std::min(kPanelRows, rows - row),
                             static_cast<std::size_t>(rows), &residual[row], &out[row]});
      }
    }
    // After the first, the results must be the same to the last bit.
    check.expect(std::format("{}, {} tokens together", name, together), out, expected,
                 together == 1 ? 3e-6 : 0);
    expected.assign(out.begin(), out.end());
  }
}

}  // namespace

void check_products(Check& check) {
  for (int number = 0; number < GGML_TYPE_COUNT && check.kernels.multiply != nullptr; ++number) {
    const auto type = static_cast<ggml_type>(number);
    if (!format_of(type)) continue;
    const bool groups = ggml_blck_size(type) <= kGroup;
    check_matrix(check, type, 1, groups ? kGroup : kBlock);
    check_matrix(check, type, 77, groups ? 2 * kBlock + 3 * kGroup : 3 * kBlock);
  }
}

}  // namespace millrace::engine::cpu::testing
