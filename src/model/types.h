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
inline constexpr int kBf16 = 30;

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
