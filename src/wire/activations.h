#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace millrace::wire {

// Activations cross a link as exact floats (32 bits), or as integers of 16 or 8 bits with one float scale for
// each 32 values. Scaled integers cannot overflow on the few huge values that residual streams carry.
[[nodiscard]] constexpr bool valid_activation_bits(int bits) { return bits == 32 || bits == 16 || bits == 8; }

// Appends `rows`, each of `width` values.
void pack_activations(std::span<const float> rows, int width, int bits, std::vector<std::uint8_t>& bytes);

// Throws Error unless `bytes` is a whole number of rows.
std::vector<float> unpack_activations(std::span<const std::uint8_t> bytes, int width, int bits);

}  // namespace millrace::wire
