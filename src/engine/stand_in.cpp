#include "engine/stand_in.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <format>
#include <map>

#include "base/random.h"

namespace millrace::engine {
namespace {

constexpr std::size_t kNoiseBytes = 4 * 16411;

ggml_type type_named(std::string_view name) {
  for (int type = 0; type < GGML_TYPE_COUNT; ++type) {
    const char* known = ggml_type_name(static_cast<ggml_type>(type));
    if (known != nullptr && name == known) return static_cast<ggml_type>(type);
  }
  return GGML_TYPE_F16;
}

double bytes_per_value(ggml_type type) {
  return static_cast<double>(ggml_type_size(type)) / ggml_blck_size(type);
}

// Quantized files often keep the head more exact than the layers.
ggml_type head_type(const model::Shape& shape, ggml_type layers) {
  const bool learned = shape.family->traits.positions == model::Positions::kLearned;
  const double positions = learned ? 4.0 * shape.context * shape.width : 0;
  const double bytes = shape.tied_head ? shape.embedding_bytes - positions : shape.head_bytes;
  const double wanted = bytes / shape.vocabulary / shape.width;
  return std::ranges::min(
      {layers, GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_Q8_0, GGML_TYPE_F16}, {},
      [&](ggml_type type) { return std::abs(bytes_per_value(type) - wanted); });
}

// Any of these bytes, as the top byte of a float, makes it between about 2^-11 and 2^-7.
std::vector<char> noise(int free_bits, int set_bits) {
  Random random(1);
  std::vector<char> bytes(kNoiseBytes);
  for (char& byte : bytes) byte = static_cast<char>((random.next() & free_bits) | set_bits);
  return bytes;
}

struct StandIns {
  std::map<std::string, model::Tensor> tensors;
  std::vector<char> wide_noise = noise(0x81, 0x3a);  // For 8-bit exponents.
  std::vector<char> half_noise = noise(0x8f, 0x10);

  void add(const std::string& name, ggml_type type, std::int64_t columns, std::int64_t rows = 1,
           int experts = 1) {
    if (columns % ggml_blck_size(type) != 0) type = columns % 32 == 0 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
    tensors[name] = {.name = name,
                     .type = type,
                     .dims = {columns, rows, experts, 1},
                     .offset = tensors.size() * 1024,
                     .bytes = ggml_row_size(type, columns) * rows * experts};
  }

  void add_layer(const model::Shape& shape, ggml_type type, int layer) {
    const auto name = [&](std::string_view module) { return std::format("blk.{}.{}.weight", layer, module); };
    const int queries = shape.heads * shape.head_size;
    add(name("attn_norm"), GGML_TYPE_F32, shape.width);
    add(name("attn_qkv"), type, shape.width, queries + 2 * shape.kv_heads * shape.head_size);
    add(name("attn_output"), type, queries, shape.width);
    add(name("ffn_norm"), GGML_TYPE_F32, shape.width);
    const bool routed = shape.experts > 0;
    const int hidden = routed ? shape.expert_feed_forward : shape.feed_forward;
    const int copies = routed ? shape.experts : 1;
    if (routed) add(name("ffn_gate_inp"), GGML_TYPE_F32, shape.width, shape.experts);
    add(name(routed ? "ffn_gate_exps" : "ffn_gate"), type, shape.width, hidden, copies);
    add(name(routed ? "ffn_up_exps" : "ffn_up"), type, shape.width, hidden, copies);
    add(name(routed ? "ffn_down_exps" : "ffn_down"), type, hidden, shape.width, copies);
  }

  void read(const model::Tensor& tensor, std::uint64_t offset, std::span<char> out) const {
    const bool wide = tensor.type == GGML_TYPE_F32 || tensor.type == GGML_TYPE_BF16;
    for (std::size_t from = (tensor.offset + offset) % kNoiseBytes; !out.empty(); from = 0) {
      const std::size_t count = std::min(out.size(), kNoiseBytes - from);
      std::memcpy(out.data(), &(wide ? wide_noise : half_noise)[from], count);
      out = out.subspan(count);
    }
  }
};

}  // namespace

WeightSource stand_in_weights(const model::Shape& real, int layers, int vocabulary) {
  const auto stand_ins = std::make_shared<StandIns>();
  const ggml_type type = type_named(real.weight_type);
  for (int layer = 0; layer < layers; ++layer) stand_ins->add_layer(real, type, layer);
  stand_ins->add("token_embd.weight", head_type(real, type), real.width, vocabulary);
  stand_ins->add("position_embd.weight", GGML_TYPE_F32, real.width, real.context);
  stand_ins->add("output_norm.weight", GGML_TYPE_F32, real.width);

  WeightSource source{real,
                      [stand_ins](const std::string& name) {
                        const auto found = stand_ins->tensors.find(name);
                        return found == stand_ins->tensors.end() ? nullptr : &found->second;
                      },
                      std::bind_front(&StandIns::read, stand_ins)};
  source.shape.layers = layers;
  source.shape.vocabulary = vocabulary;
  source.shape.tied_head = true;
  return source;
}

}  // namespace millrace::engine
