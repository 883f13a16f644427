#include "model/shape.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "llama/runtime.h"
#include "model/gguf.h"

namespace millrace::model {
namespace {

constexpr int kMistralWindow = 4096;

Metadata graph_keys(const Metadata& all) {
  Metadata keys(all.file());
  for (const auto& [key, value] : all.values()) {
    if (key.starts_with("tokenizer.") || key.starts_with("split.") || key.starts_with("millrace.")) continue;
    if (key != "general.alignment") keys.set(key, value);
  }
  return keys;
}

// Recognises Mistral 7B v0.1 and its fine-tunes, whose sliding window converters dropped. Later versions have
// another RoPE base.
bool is_first_mistral(const Metadata& keys) {
  constexpr std::pair<const char*, float> kTraits[] = {{"llama.block_count", 32},
                                                       {"llama.embedding_length", 4096},
                                                       {"llama.feed_forward_length", 14336},
                                                       {"llama.context_length", 32768},
                                                       {"llama.attention.head_count_kv", 8}};
  const auto has = [&](const auto& trait) {
    return keys.has(trait.first) && !keys.values().at(trait.first).list &&
           keys.number(trait.first) == trait.second;
  };
  return std::ranges::all_of(kTraits, has) && keys.number("llama.rope.freq_base", 10000) == 10000 &&
         keys.integer("llama.expert_count", 0) == 0;
}

// The longest context that is computed correctly. If llama.cpp ignores the model's sliding window, that is
// one window, within which sliding attention is plain attention.
int correct_context(const Metadata& keys, const llama::GraphTraits& traits) {
  const std::string key = traits.architecture + ".attention.sliding_window";
  const int window =
      traits.computes_window ? 0 : keys.integer(key, is_first_mistral(keys) ? kMistralWindow : 0);
  return window > 0 ? std::min(window, traits.context) : traits.context;
}

void measure_weights(Shape& shape) {
  shape.layer_bytes.assign(shape.layers, 0);
  std::map<std::vector<int>, SharedWeights> shared;
  std::map<int, std::uint64_t> bytes_by_type{{kF32, 0}};
  for (const Tensor& tensor : shape.tensors) {
    const auto found = shape.traits.weights.find(tensor.name);
    if (found == shape.traits.weights.end()) continue;
    const llama::Weight& weight = found->second;
    if (weight.layer >= 0) {
      shape.layer_bytes[weight.layer] += tensor.bytes;
      bytes_by_type[tensor.type] += tensor.bytes;
    } else if (!weight.users.empty()) {
      SharedWeights& group = shared.try_emplace(weight.users, tensor.name, weight.users).first->second;
      group.bytes += tensor.bytes;
      if (tensor.name == "token_embd.weight") group.name = "embedding";
      if (tensor.name.starts_with("output") && group.name != "embedding") group.name = "head";
    }
  }
  shape.shared.clear();
  for (auto& entry : shared) shape.shared.push_back(std::move(entry.second));
  const auto commonest =
      std::ranges::max_element(bytes_by_type, {}, [](const auto& entry) { return entry.second; });
  shape.weight_type = weight_type_info(commonest->first)->name;
}

int stored_type(const Shape& shape, const Tensor& tensor, Quantization quantization) {
  const auto weight = shape.traits.weights.find(tensor.name);
  if (weight == shape.traits.weights.end() || !weight->second.any_type || tensor.dims[1] == 1 ||
      tensor.type == kI32) {
    return tensor.type;
  }
  if (tensor.name == "position_embd.weight" || tensor.name.ends_with("ffn_gate_inp.weight")) return kF32;
  int type = type_of(quantization);
  // Four bits in the head cost far more quality than they save room.
  if (type == kQ4_0 && weight->second.layer < 0 && weight->second.multiplied_share > 0) type = kQ8_0;
  return tensor.dims[0] % weight_type_info(type)->block_values == 0 ? type : kF16;
}

}  // namespace

bool SharedWeights::is_needed_by(LayerRange range) const {
  const auto user = std::ranges::lower_bound(users, range.begin);
  return user != users.end() && *user < range.end;
}

std::vector<Part> Shape::parts(LayerRange range) const {
  std::vector<Part> parts{{Part::Kind::kMetadata}};
  for (int i = 0; i < std::ssize(shared); ++i) {
    if (shared[i].is_needed_by(range)) parts.push_back({Part::Kind::kShared, i});
  }
  for (int layer = range.begin; layer < range.end; ++layer) parts.push_back({Part::Kind::kLayer, layer});
  return parts;
}

std::optional<Part> Shape::part_of(const std::string& tensor) const {
  const auto weight = traits.weights.find(tensor);
  if (weight == traits.weights.end()) return std::nullopt;
  if (weight->second.layer >= 0) return Part{Part::Kind::kLayer, weight->second.layer};
  const auto group = std::ranges::find(shared, weight->second.users, &SharedWeights::users);
  if (group == shared.end()) return std::nullopt;
  return Part{Part::Kind::kShared, static_cast<int>(group - shared.begin())};
}

std::string Shape::name_of(Part part) const {
  if (part.kind == Part::Kind::kLayer) return std::format("layer {}", part.index);
  return part.kind == Part::Kind::kShared ? shared.at(part.index).name : "metadata";
}

std::uint64_t Shape::weight_bytes(LayerRange range) const {
  std::uint64_t bytes = 0;
  for (const Part& part : parts(range)) {
    if (part.kind == Part::Kind::kShared) bytes += shared[part.index].bytes;
    if (part.kind == Part::Kind::kLayer) bytes += layer_bytes.at(part.index);
  }
  return bytes;
}

llama::Outline outline_of(const Metadata& keys, std::vector<Tensor> tensors, int vocabulary) {
  Metadata own = graph_keys(keys);
  own.set_text("tokenizer.ggml.model", "none");
  if (const std::string key = keys.text("general.architecture") + ".vocab_size"; !own.has(key))
    own.set_integer(key, vocabulary);
  std::ranges::sort(tensors, {}, &Tensor::name);
  llama::Outline outline{keys.file(), encode_gguf_header(own, tensors), 0, vocabulary};
  outline.file_bytes =
      tensors.empty() ? outline.header.size() : tensors.back().offset + padded(tensors.back().bytes);
  return outline;
}

Shape examine_again(const Metadata& keys, std::vector<Tensor> tensors, int vocabulary) {
  std::ranges::sort(tensors, {}, &Tensor::name);
  Shape shape{
      .vocabulary = vocabulary, .keys = graph_keys(keys), .outline = outline_of(keys, tensors, vocabulary)};
  shape.tensors = std::move(tensors);
  shape.traits = llama::inspect(shape.outline);
  shape.name = keys.text("general.name", shape.traits.architecture);
  shape.layers = static_cast<int>(shape.traits.layers.size());
  shape.context = correct_context(keys, shape.traits);
  if (shape.context < 1) keys.refuse(shape.traits.architecture + ".context_length", "must be above zero");
  measure_weights(shape);
  return shape;
}

Shape examine(const Metadata& keys, std::vector<Tensor> tensors, int vocabulary) {
  llama::require_survival(keys.file(), [&] { examine_again(keys, tensors, vocabulary); });
  return examine_again(keys, std::move(tensors), vocabulary);
}

std::map<std::string, Dims> possible_tensors(const Metadata& keys, int vocabulary) {
  const llama::Outline outline = outline_of(keys, {}, vocabulary);
  llama::require_survival(keys.file(), [&] { llama::possible_tensors(outline); });
  return llama::possible_tensors(outline);
}

Shape quantized(Shape shape, Quantization quantization) {
  for (Tensor& tensor : shape.tensors)
    tensor = make_tensor(tensor.name, stored_type(shape, tensor, quantization), tensor.dims);
  shape.outline = outline_of(shape.keys, shape.tensors, shape.vocabulary);
  measure_weights(shape);
  return shape;
}

}  // namespace millrace::model
