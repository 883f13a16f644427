#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "engine/cpu/choice.h"
#include "engine/cpu/packing.h"

namespace millrace::engine::cpu {
namespace {

constexpr int kColumns = 2 * kGroup;
constexpr int kRows = 256;

// A row of the given type in which every byte of weights is `byte`, and every scale 1.
std::vector<std::byte> uniform_row(ggml_type type, int byte) {
  std::vector row(ggml_row_size(type, kColumns), static_cast<std::byte>(byte));
  const ggml_fp16_t one = ggml_fp32_to_fp16(1);
  for (std::size_t at = 0; at < row.size(); at += ggml_type_size(type))
    std::memcpy(&row[at], &one, sizeof one);
  return row;
}

class ProductsTest : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    setenv("MILLRACE_KERNELS", GetParam(), 1);
    try {
      kernels_ = chosen_kernels();
    } catch (const InputError& error) {
      GTEST_SKIP() << error.what();
    }
  }
  void TearDown() override { unsetenv("MILLRACE_KERNELS"); }

  const Kernels* kernels_ = nullptr;
};

// Random weights never come near the limits of the 16-bit sums.
TEST_P(ProductsTest, EveryWeightTimesTheLargestInputsIsExact) {
  std::vector<float> inputs;
  for (const int signs : {0b00, 0b01, 0b10, 0b11}) {
    for (int i = 0; i < kColumns; ++i) inputs.push_back((signs >> i % 2 & 1) != 0 ? -127 : 127);
  }
  const int tokens = static_cast<int>(inputs.size()) / kColumns;

  for (const ggml_type type : {GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    PackedMatrix matrix = packed_layout(type, kRows, kColumns).value_or(PackedMatrix{});
    std::vector<std::byte> packed(panels_of(matrix) * matrix.panel_bytes);
    matrix.data = packed.data();
    std::vector<QuantizedGroup> rounded(inputs.size() / kGroup);
    kernels_->quantize(matrix.format, inputs.data(), rounded.data(), static_cast<int>(rounded.size()));
    std::vector<float> expected(tokens * kRows);
    for (int row = 0; row < kRows; ++row) {
      const auto bytes = uniform_row(type, row);
      pack_row(matrix, packed.data(), row, bytes.data());
      float weights[kColumns];
      ggml_get_type_traits(type)->to_float(bytes.data(), weights, kColumns);
      for (int i = 0; i < tokens * kColumns; ++i) {
        const QuantizedGroup& group = rounded[i / kGroup];
        const float input = group.scale * static_cast<float>(group.values[i % kGroup]);
        ASSERT_LE(std::abs(input - inputs[i]), 1);
        expected[i / kColumns * kRows + row] += weights[i % kColumns] * input;
      }
    }
    std::vector<float> out(expected.size());
    for (int panel = 0; panel < panels_of(matrix); ++panel)
      kernels_->multiply({.matrix = matrix, .input = rounded.data(), .tokens = tokens, .out = out.data()},
                         panel);
    EXPECT_EQ(out, expected) << ggml_type_name(type);
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, ProductsTest, ::testing::Values("avx512", "avx512bw", "avxvnni", "avx2"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace millrace::engine::cpu
