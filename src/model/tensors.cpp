#include "model/tensors.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "model/types.h"

namespace millrace::model {
namespace {

using Kind = Part::Kind;

std::string layer_prefix(int layer) { return std::format("blk.{}.", layer); }

// The dimensions of a module's weight. A layer's modules are named without their prefix.
std::optional<Dims> weight_dims(const Shape& shape, std::string_view module, bool in_layer) {
  const Traits& traits = shape.family->traits;
  const std::int64_t width = shape.width;
  const std::int64_t queries = shape.heads * shape.head_size;
  const std::int64_t keys = shape.kv_heads * shape.head_size;
  const bool gated = traits.activation == Activation::kGatedSilu;
  if (!in_layer) {
    if (module == "token_embd" || module == "output") return Dims{width, shape.vocabulary, 1, 1};
    if (module == "output_norm") return Dims{width, 1, 1, 1};
    if (module == "position_embd" && traits.positions == Positions::kLearned)
      return Dims{width, shape.context, 1, 1};
    return std::nullopt;
  }
  if (module == "attn_norm" || module == "ffn_norm") return Dims{width, 1, 1, 1};
  if (module == "attn_q_norm" || module == "attn_k_norm") return Dims{shape.head_size, 1, 1, 1};
  if (module == "attn_qkv") return Dims{width, queries + 2 * keys, 1, 1};
  if (module == "attn_q") return Dims{width, queries, 1, 1};
  if (module == "attn_k" || module == "attn_v") return Dims{width, keys, 1, 1};
  if (module == "attn_output") return Dims{queries, width, 1, 1};
  if (module == "ffn_up" || (module == "ffn_gate" && gated)) return Dims{width, shape.feed_forward, 1, 1};
  if (module == "ffn_down") return Dims{shape.feed_forward, width, 1, 1};
  if (shape.experts == 0 || !gated) return std::nullopt;
  if (module == "ffn_gate_inp") return Dims{width, shape.experts, 1, 1};
  if (module == "ffn_gate_exps" || module == "ffn_up_exps")
    return Dims{width, shape.expert_feed_forward, shape.experts, 1};
  if (module == "ffn_down_exps") return Dims{shape.expert_feed_forward, width, shape.experts, 1};
  return std::nullopt;
}

bool is_vector(std::string_view name) { return name.ends_with(".bias") || name.ends_with("_norm.weight"); }

// The tensors that `part` cannot do without.
std::set<std::string> needed_tensors(const Shape& shape, Part part, bool fused, bool routed) {
  const Traits& traits = shape.family->traits;
  const std::string prefix = part.kind == Kind::kLayer ? layer_prefix(part.layer) : "";
  std::set<std::string> names;
  const auto need = [&](std::initializer_list<std::string_view> modules) {
    for (const std::string_view module : modules) {
      names.insert(std::format("{}{}.weight", prefix, module));
      if (module.ends_with("_norm") && traits.norm == Norm::kLayer)
        names.insert(std::format("{}{}.bias", prefix, module));
    }
  };
  if (part.kind == Kind::kEmbedding) {
    need({"token_embd"});
    if (traits.positions == Positions::kLearned) need({"position_embd"});
  } else if (part.kind == Kind::kHead) {
    need({"output_norm"});
    if (!shape.tied_head) need({"output"});
  } else if (part.kind == Kind::kLayer) {
    need({"attn_norm", "attn_output", "ffn_norm"});
    fused ? need({"attn_qkv"}) : need({"attn_q", "attn_k", "attn_v"});
    routed ? need({"ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"})
           : need({"ffn_up", "ffn_down"});
    if (!routed && traits.activation == Activation::kGatedSilu) need({"ffn_gate"});
    for (const std::string_view name : shape.family->required_tensors)
      names.insert(prefix + std::string(name));
  }
  return names;
}

void check_tensor(const Shape& shape, const Tensor& tensor, std::string_view source) {
  const std::optional<Dims> dims = expected_dims(shape, tensor.name);
  if (!dims) {
    throw InputError("{}: tensor {} has no place in this {} model", source, printable(tensor.name),
                     shape.family->name);
  }
  if (tensor.dims != *dims) {
    throw InputError("{}: tensor {} is {}, but the model's dimensions make it {}", source, tensor.name,
                     describe(tensor.dims), describe(*dims));
  }
  if (is_vector(tensor.name) && tensor.type != kF32) {
    throw InputError("{}: tensor {} is {}, but norms and biases must be f32", source, tensor.name,
                     weight_type_info(tensor.type)->name);
  }
}

}  // namespace

std::string Part::name() const {
  if (kind == Kind::kLayer) return std::format("layer {}", layer);
  return kind == Kind::kMetadata ? "metadata" : kind == Kind::kEmbedding ? "embedding" : "head";
}

std::vector<Part> parts_for(const Shape& shape, LayerRange range) {
  std::vector<Part> parts{{Kind::kMetadata}};
  if (range.empty()) return parts;
  const bool last = range.end == shape.layers;
  if (range.begin == 0 || (last && shape.tied_head)) parts.push_back({Kind::kEmbedding});
  for (int layer = range.begin; layer < range.end; ++layer) parts.push_back({Kind::kLayer, layer});
  if (last) parts.push_back({Kind::kHead});
  return parts;
}

std::optional<Part> part_of(std::string_view tensor_name) {
  if (!tensor_name.starts_with("blk."))
    return Part{tensor_name.starts_with("output") ? Kind::kHead : Kind::kEmbedding};
  int layer = 0;
  std::from_chars(tensor_name.data() + 4, tensor_name.data() + tensor_name.size(), layer);
  if (layer < 0 || !tensor_name.starts_with(layer_prefix(layer))) return std::nullopt;
  return Part{Kind::kLayer, layer};
}

std::optional<Dims> expected_dims(const Shape& shape, std::string_view name) {
  const std::optional<Part> part = part_of(name);
  if (!part || part->layer >= shape.layers) return std::nullopt;
  const bool in_layer = part->kind == Kind::kLayer;
  if (in_layer) name.remove_prefix(layer_prefix(part->layer).size());
  const std::string_view module = name.substr(0, name.find('.'));
  const std::string_view suffix = name.substr(module.size());
  const std::optional<Dims> weight = weight_dims(shape, module, in_layer);
  if (!weight || suffix == ".weight") return weight;
  if (suffix != ".bias") return std::nullopt;
  if (module.ends_with("_norm")) return shape.family->traits.norm == Norm::kLayer ? weight : std::nullopt;
  if (!in_layer || module == "ffn_gate_inp" || module.ends_with("_exps")) return std::nullopt;
  return Dims{(*weight)[1], 1, 1, 1};
}

void check_part(const Shape& shape, Part part, const std::vector<const Tensor*>& tensors,
                std::string_view source) {
  std::set<std::string> present;
  for (const Tensor* tensor : tensors) {
    check_tensor(shape, *tensor, source);
    present.insert(tensor->name);
  }
  const auto has = [&](const char* name) { return present.contains(layer_prefix(part.layer) + name); };
  const std::set<std::string> needed =
      needed_tensors(shape, part, has("attn_qkv.weight"), has("ffn_gate_inp.weight"));
  for (const std::string& name : needed) {
    if (!present.contains(name)) throw InputError("{}: tensor {} is missing", source, name);
  }
  for (const std::string& name : present) {
    const std::string weight = name.substr(0, name.rfind('.')) + ".weight";
    if (needed.contains(weight) || (present.contains(weight) && weight.ends_with("_norm.weight"))) continue;
    throw InputError("{}: tensor {} does not go with the other tensors of the {}", source, name, part.name());
  }
}

Tensor plan_tensor(const Shape& shape, std::string name, const Dims& dims, Quantization quantization) {
  int type = std::array{kF32, kF16, kQ8_0, kQ4_0}[static_cast<int>(quantization)];
  // Four bits in the head cost far more quality than they save room.
  if (type == kQ4_0 && name == (shape.tied_head ? "token_embd.weight" : "output.weight")) type = kQ8_0;
  if (dims[0] % weight_type_info(type)->block_values != 0) type = kF16;
  if (is_vector(name) || name == "position_embd.weight" || name.ends_with("ffn_gate_inp.weight")) type = kF32;
  return {.name = std::move(name),
          .type = type,
          .dims = dims,
          .bytes = bytes_of(type, dims[0] * dims[1] * dims[2] * dims[3])};
}

std::vector<Tensor> plan_tensors(const Shape& shape, Quantization quantization) {
  const bool fused = std::ranges::count(shape.family->required_tensors, "attn_qkv.weight") > 0;
  std::vector<Tensor> tensors;
  for (const Part& part : parts_for(shape, {0, shape.layers})) {
    for (const std::string& name : needed_tensors(shape, part, fused, shape.experts > 0)) {
      tensors.push_back(plan_tensor(shape, name, expected_dims(shape, name).value(), quantization));
    }
  }
  return tensors;
}

void measure_weights(Shape& shape, const std::vector<Tensor>& tensors) {
  shape.layer_bytes.assign(shape.layers, 0);
  shape.embedding_bytes = shape.head_bytes = 0;
  std::map<int, std::uint64_t> layer_bytes_by_type;
  for (const Tensor& tensor : tensors) {
    const Part part = part_of(tensor.name).value();
    if (part.kind == Kind::kEmbedding) shape.embedding_bytes += tensor.bytes;
    if (part.kind == Kind::kHead) shape.head_bytes += tensor.bytes;
    if (part.kind != Kind::kLayer) continue;
    shape.layer_bytes.at(part.layer) += tensor.bytes;
    layer_bytes_by_type[tensor.type] += tensor.bytes;
  }
  const auto largest =
      std::ranges::max_element(layer_bytes_by_type, {}, [](const auto& entry) { return entry.second; });
  shape.weight_type = weight_type_info(largest->first)->name;
}

std::string describe(const Dims& dims) {
  std::size_t used = dims.size();
  while (used > 1 && dims[used - 1] == 1) --used;
  std::string text = std::to_string(dims[0]);
  for (std::size_t i = 1; i < used; ++i) text += std::format(" x {}", dims[i]);
  return text;
}

}  // namespace millrace::model
