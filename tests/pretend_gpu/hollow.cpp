#include "hollow.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <random>
#include <span>
#include <vector>

#include "settings.h"

namespace pretend {
namespace {

constexpr double kBytesPerS = 2.4e12;
constexpr double kProductsPerS = 2e14;
constexpr double kKernelS = 2e-6;
constexpr int kWidestRow = 1 << 19;

const std::vector<float>& zipf_logits() {
  static const std::vector<float> logits = [] {
    std::vector<float> values(kWidestRow);
    for (int rank = 0; rank < kWidestRow; ++rank)
      values[rank] = -2 * std::log(1.0F + static_cast<float>(rank));
    return values;
  }();
  return logits;
}

// The likeliest of `choices`. It is never one of the first few, among which a tokenizer keeps its stops.
std::int64_t likeliest(std::int64_t choices) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): every run must make the same choices.
  thread_local std::mt19937 random(1);
  if (std::bernoulli_distribution(settings().repeats)(random)) return choices / 2;
  return std::uniform_int_distribution<std::int64_t>(choices / 4, choices - 1)(random);
}

}  // namespace

double seconds_for(const ggml_tensor& node) {
  const auto results = static_cast<double>(ggml_nelements(&node));
  double bytes = 2 * static_cast<double>(ggml_nbytes(node.op == GGML_OP_SET_ROWS ? node.src[0] : &node));
  double products = 0;
  if (results > 0 && (node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID)) {
    const ggml_tensor& matrix = *node.src[0];
    const double chosen = static_cast<double>(ggml_nrows(&node)) / static_cast<double>(matrix.ne[2]);
    bytes +=
        static_cast<double>(ggml_nbytes(&matrix)) * (node.op == GGML_OP_MUL_MAT ? 1 : std::min(1.0, chosen));
    products = results * static_cast<double>(matrix.ne[0]);
  } else if (node.op == GGML_OP_FLASH_ATTN_EXT && node.src[3] != nullptr) {
    const ggml_tensor& keys = *node.src[1];
    const ggml_tensor& mask = *node.src[3];
    bytes += 2.0 *
             static_cast<double>(ggml_row_size(keys.type, keys.ne[0]) * keys.ne[2] * mask.ne[0] * mask.ne[3]);
    products = 2 * results * static_cast<double>(mask.ne[0]);
  }
  return kKernelS + std::hypot(bytes / kBytesPerS, products / kProductsPerS);
}

void make_up(const ggml_tensor& tensor, void* to, std::size_t bytes) {
  const std::size_t width = tensor.op == GGML_OP_GET_ROWS && tensor.ne[0] == 1 ? tensor.ne[1] : tensor.ne[0];
  std::memset(to, 0, bytes);
  if (tensor.type == GGML_TYPE_I32) {
    const std::span indices(static_cast<std::int32_t*>(to), bytes / sizeof(std::int32_t));
    const std::int64_t choices = tensor.op == GGML_OP_TOP_K ? tensor.src[0]->ne[0] : tensor.ne[0];
    for (std::size_t i = 0; i < indices.size(); ++i)
      indices[i] =
          static_cast<std::int32_t>(i % width == 0 ? likeliest(choices) : (indices[i - 1] + 1) % choices);
  }
  if (tensor.type != GGML_TYPE_F32 || width > kWidestRow) return;
  const std::span values(static_cast<float*>(to), bytes / sizeof(float));
  if (tensor.op == GGML_OP_SUM_ROWS) {
    // The share of all probability that so many of the likeliest tokens have.
    const auto summed = static_cast<float>(tensor.src[0]->ne[0]);
    return void(
        std::ranges::fill(values, 1 - 6 / (summed * std::numbers::pi_v<float> * std::numbers::pi_v<float>)));
  }
  const std::span ranked = std::span(zipf_logits()).first(width);
  for (std::size_t row = 0; row + width <= values.size(); row += width) {
    const std::int64_t first = tensor.op == GGML_OP_GET_ROWS ? 0 : likeliest(std::ssize(ranked));
    std::ranges::rotate_copy(ranked, ranked.end() - first, values.begin() + static_cast<std::ptrdiff_t>(row));
  }
}

}  // namespace pretend
