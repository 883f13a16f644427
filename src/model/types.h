#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace millrace::model {

// Values of ggml_type, which the GGUF format fixes.
inline constexpr int kF32 = 0;
inline constexpr int kF16 = 1;
inline constexpr int kQ4_0 = 2;
inline constexpr int kQ8_0 = 8;
inline constexpr int kI32 = 26;
inline constexpr int kBf16 = 30;
inline constexpr int kMxfp4 = 39;

// How imported matrices are stored.
enum class Quantization { kF32, kF16, kQ8_0, kQ4_0 };

// "f32", "f16", "q8_0" or "q4_0", in any letter case. Throws InputError otherwise.
Quantization parse_quantization(std::string_view text);
// Parses a flag's value like parse_quantization(). The result is empty if the flag was not given.
std::optional<Quantization> optional_quantization(std::string_view text);
std::string_view name_of(Quantization quantization);
int type_of(Quantization quantization);

// The name of a ggml tensor type, and how many values and bytes one of its blocks has.
struct TypeInfo {
  std::string_view name;
  std::int64_t block_values = 1;
  std::uint64_t block_bytes = 0;
};

// Empty unless this ggml knows `type` as one that weights can have.
std::optional<TypeInfo> weight_type_info(std::uint32_t type);

// The size of `values` values, which must fill whole blocks.
std::uint64_t bytes_of(int type, std::int64_t values);

}  // namespace millrace::model
