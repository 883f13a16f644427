#include "engine/engine.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "engine/cpu/operations.h"
#include "engine/stage.h"

namespace millrace::engine {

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

KvType resolve_kv_type(KvType type, const model::Shape& shape) {
  if (type != KvType::kAuto) return type;
  return shape.weight_type == "f32" ? KvType::kF32 : KvType::kF16;
}

// A GPU's layout has no padding, so it never takes more.
std::uint64_t kv_block_bytes(const model::Shape& shape, KvType type) {
  return 2 * cpu::page_layout(shape, resolve_kv_type(type, shape)).half_bytes * shape.kv_heads;
}

int max_batch_tokens(const model::Shape& shape) { return std::clamp((1 << 21) / shape.width, 256, 2048); }

}  // namespace millrace::engine
