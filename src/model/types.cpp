#include "model/types.h"

#include <ggml.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace millrace::model {
namespace {

constexpr std::array<std::string_view, 4> kQuantizationNames{"f32", "f16", "q8_0", "q4_0"};

}  // namespace

static_assert(kF32 == GGML_TYPE_F32 && kF16 == GGML_TYPE_F16 && kQ4_0 == GGML_TYPE_Q4_0 &&
              kQ8_0 == GGML_TYPE_Q8_0 && kI32 == GGML_TYPE_I32 && kBf16 == GGML_TYPE_BF16 &&
              kMxfp4 == GGML_TYPE_MXFP4);

Quantization parse_quantization(std::string_view text) {
  const auto* found = std::ranges::find(kQuantizationNames, lower(trim(text)));
  if (found == kQuantizationNames.end()) {
    throw InputError("unknown quantization '{}'; choose f32, f16, q8_0 or q4_0", printable(text));
  }
  return static_cast<Quantization>(found - kQuantizationNames.begin());
}

std::optional<Quantization> optional_quantization(std::string_view text) {
  return text.empty() ? std::nullopt : std::optional(parse_quantization(text));
}

std::string_view name_of(Quantization quantization) {
  return kQuantizationNames[static_cast<int>(quantization)];
}

int type_of(Quantization quantization) {
  return std::array{kF32, kF16, kQ8_0, kQ4_0}[static_cast<int>(quantization)];
}

std::optional<TypeInfo> weight_type_info(std::uint32_t type) {
  if (type >= GGML_TYPE_COUNT) return std::nullopt;
  const ggml_type_traits* traits = ggml_get_type_traits(static_cast<ggml_type>(type));
  // This rules out retired types, and those that only hold activations.
  if (traits->blck_size == 0 || (traits->is_quantized && traits->to_float == nullptr)) return std::nullopt;
  return TypeInfo{traits->type_name, traits->blck_size, traits->type_size};
}

std::uint64_t bytes_of(int type, std::int64_t values) {
  const TypeInfo info = weight_type_info(type).value();
  return values / info.block_values * info.block_bytes;
}

}  // namespace millrace::model
