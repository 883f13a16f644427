#pragma once

#include <string_view>

#include "model/shape.h"

namespace millrace::model {

enum class KvType { kAuto, kF32, kF16, kQ8 };  // kAuto is F32 for a model with F32 matrices, else F16.

KvType parse_kv_type(std::string_view name);  // auto, f32, f16 or q8_0; throws InputError.
std::string_view kv_type_name(KvType type);

// The ggml type in which this model's KV is stored when `type` is asked for.
int stored_kv_type(KvType type, const Shape& shape);
double cache_bytes(const llama::CacheSize& size, int stored_type);

}  // namespace millrace::model
