#include "model/types.h"

#include <ggml.h>

namespace millrace::model {

static_assert(kF32 == GGML_TYPE_F32 && kF16 == GGML_TYPE_F16 && kQ4_0 == GGML_TYPE_Q4_0 &&
              kQ8_0 == GGML_TYPE_Q8_0 && kBf16 == GGML_TYPE_BF16);

std::optional<TypeInfo> weight_type_info(std::uint32_t type) {
  if (type >= GGML_TYPE_COUNT) return std::nullopt;
  const ggml_type_traits* traits = ggml_get_type_traits(static_cast<ggml_type>(type));
  // Integers, retired types and the types that only hold activations cannot be turned into floats.
  if (traits->blck_size == 0 || (traits->to_float == nullptr && type != GGML_TYPE_F32)) return std::nullopt;
  return TypeInfo{traits->type_name, traits->blck_size, traits->type_size};
}

std::uint64_t bytes_of(int type, std::int64_t values) {
  const TypeInfo info = weight_type_info(type).value();
  return values / info.block_values * info.block_bytes;
}

}  // namespace millrace::model
