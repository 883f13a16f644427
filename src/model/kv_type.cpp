#include "model/kv_type.h"

#include "base/error.h"
#include "base/text.h"

namespace millrace::model {

KvType parse_kv_type(std::string_view name) {
  for (const KvType type : {KvType::kAuto, KvType::kF32, KvType::kF16, KvType::kQ8}) {
    if (lower(trim(name)) == kv_type_name(type)) return type;
  }
  throw InputError("the KV type must be auto, f32, f16 or q8_0, not '{}'", printable(name));
}

std::string_view kv_type_name(KvType type) {
  switch (type) {
    case KvType::kF32:
      return "f32";
    case KvType::kF16:
      return "f16";
    case KvType::kQ8:
      return "q8_0";
    default:
      return "auto";
  }
}

int stored_kv_type(KvType type, const Shape& shape) {
  if (type == KvType::kQ8) return shape.traits.heads_fill_blocks ? kQ8_0 : kF16;
  return type == KvType::kF32 || (type == KvType::kAuto && shape.weight_type == "f32") ? kF32 : kF16;
}

double cache_bytes(const llama::CacheSize& size, int stored_type) {
  const TypeInfo info = weight_type_info(stored_type).value();
  return size.kv_values * static_cast<double>(info.block_bytes) / static_cast<double>(info.block_values) +
         size.other_bytes;
}

}  // namespace millrace::model
