#include "wire/activations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace millrace::wire {
namespace {

static_assert(std::endian::native == std::endian::little);
constexpr int kGroup = 32;

std::size_t row_bytes(std::size_t width, int bits) {
  return width * bits / 8 + (bits == 32 ? 0 : (width + kGroup - 1) / kGroup * sizeof(float));
}

template <typename Integer>
void pack_row(const float* row, int width, std::uint8_t* out) {
  for (int start = 0; start < width; start += kGroup) {
    const int count = std::min(kGroup, width - start);
    // Magnitudes order like their bit patterns, which vectorises and puts NaN above every number.
    std::int32_t largest = 0;
    for (int i = 0; i < count; ++i)
      largest = std::max(largest, std::bit_cast<std::int32_t>(row[start + i]) & 0x7fffffff);
    const float scale = std::bit_cast<float>(largest) / std::numeric_limits<Integer>::max();
    Integer values[kGroup] = {};
    if (std::isnormal(scale)) {
      const float inverse = 1 / scale;
      for (int i = 0; i < count; ++i) {
        values[i] = static_cast<Integer>(row[start + i] * inverse + std::copysign(0.5F, row[start + i]));
      }
    }
    std::memcpy(out, &scale, sizeof scale);
    std::memcpy(out + sizeof scale, values, count * sizeof(Integer));
    out += sizeof scale + count * sizeof(Integer);
  }
}

template <typename Integer>
void unpack_row(const std::uint8_t* in, int width, float* row) {
  for (int start = 0; start < width; start += kGroup) {
    const int count = std::min(kGroup, width - start);
    float scale = 0;
    Integer values[kGroup];
    std::memcpy(&scale, in, sizeof scale);
    std::memcpy(values, in + sizeof scale, count * sizeof(Integer));
    for (int i = 0; i < count; ++i) row[start + i] = scale * values[i];
    in += sizeof scale + count * sizeof(Integer);
  }
}

}  // namespace

void pack_activations(std::span<const float> rows, int width, int bits, std::vector<std::uint8_t>& bytes) {
  MILLRACE_CHECK(valid_activation_bits(bits) && rows.size() % width == 0);
  const std::size_t stride = row_bytes(width, bits);
  std::size_t at = bytes.size();
  bytes.resize(at + rows.size() / width * stride);
  for (std::size_t start = 0; start < rows.size(); start += width, at += stride) {
    if (bits == 32) std::memcpy(&bytes[at], &rows[start], stride);
    if (bits == 16) pack_row<std::int16_t>(&rows[start], width, &bytes[at]);
    if (bits == 8) pack_row<std::int8_t>(&rows[start], width, &bytes[at]);
  }
}

std::vector<float> unpack_activations(std::span<const std::uint8_t> bytes, int width, int bits) {
  if (!valid_activation_bits(bits) || bytes.size() % row_bytes(width, bits) != 0) {
    throw Error("{} bytes are not rows of {} activations of {} bits", bytes.size(), width, bits);
  }
  const std::size_t stride = row_bytes(width, bits);
  std::vector<float> rows(bytes.size() / stride * width);
  for (std::size_t start = 0, at = 0; start < rows.size(); start += width, at += stride) {
    if (bits == 32) std::memcpy(&rows[start], &bytes[at], stride);
    if (bits == 16) unpack_row<std::int16_t>(&bytes[at], width, &rows[start]);
    if (bits == 8) unpack_row<std::int8_t>(&bytes[at], width, &rows[start]);
  }
  return rows;
}

}  // namespace millrace::wire
