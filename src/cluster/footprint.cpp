#include "cluster/footprint.h"

#include <algorithm>
#include <cmath>

#include "llama/bands.h"

namespace millrace::cluster {
namespace {

constexpr std::uint64_t kCellBytes = 320;  // llama.cpp's record of which sequences hold a token, and where.
constexpr double kTypicalTokens = 4;       // Layers are compared by what a batch of this size reads.

template <typename Combine>
Totals combined(const Totals& a, const Totals& b, Combine combine) {
  return {combine(a.weight_bytes, b.weight_bytes),
          combine(a.kv_bytes, b.kv_bytes),
          combine(a.state_bytes, b.state_bytes),
          combine(a.fixed_bytes, b.fixed_bytes),
          combine(a.expert_bytes, b.expert_bytes),
          combine(a.snapshot_bytes, b.snapshot_bytes),
          combine(a.work, b.work),
          combine(a.attention, b.attention)};
}

// Counts each layer's matrices, and sets its `work` to the bytes of them that a typical batch reads.
Arithmetic count_weights(const model::Shape& shape, std::vector<LayerFootprint>& each) {
  Arithmetic sum{.active_share = 0};
  for (const model::Tensor& tensor : shape.tensors) {
    const auto found = shape.traits.weights.find(tensor.name);
    if (found == shape.traits.weights.end() || found->second.multiplied_share == 0) continue;
    const llama::Weight& weight = found->second;
    const auto bytes = static_cast<double>(tensor.bytes);
    const double parameters = weight.multiplied_share * static_cast<double>(tensor.values());
    if (weight.layer < 0) {
      sum.head_bytes += bytes;
      sum.head_parameters += parameters;
      continue;
    }
    Totals& size = each[weight.layer].size;
    size.work += bytes * Arithmetic{.active_share = weight.multiplied_share}.read_share(kTypicalTokens);
    size.expert_bytes += weight.experts ? tensor.bytes : 0;
    (weight.experts ? sum.expert_bytes : sum.dense_bytes) += bytes / shape.layers;
    sum.active_share += weight.experts ? weight.multiplied_share * bytes / shape.layers : 0;
    if (weight.experts) sum.active_experts = weight.multiplied_share * static_cast<double>(tensor.dims[2]);
    sum.parameters += parameters / shape.layers;
  }
  sum.active_share = sum.expert_bytes > 0 ? sum.active_share / sum.expert_bytes : 1;
  return sum;
}

void scale_to_mean(std::vector<LayerFootprint>& each, double Totals::* field) {
  double total = 0;
  for (const LayerFootprint& layer : each) total += layer.size.*field;
  for (LayerFootprint& layer : each)
    layer.size.*field *= total > 0 ? static_cast<double>(each.size()) / total : 0;
}

}  // namespace

double Arithmetic::read_share(double tokens) const { return 1 - std::pow(1 - active_share, tokens); }

Footprint::Footprint(std::vector<LayerFootprint> each, std::vector<model::SharedWeights> shared,
                     std::uint64_t token_bytes)
    : layers(static_cast<int>(each.size())),
      each_(std::move(each)),
      before_{{.work = 0, .attention = 0}},
      shared_(std::move(shared)),
      token_bytes_(token_bytes) {
  for (int layer = 0; layer < layers; ++layer) {
    before_.push_back(combined(before_.back(), each_[layer].size, std::plus{}));
    uniform_ &= each_[layer] == each_[0];
    if (may_cut(layer)) cuts_.push_back(layer);
  }
  usual_activation_bytes_ = cuts_.empty() ? 0 : each_[cuts_[cuts_.size() / 2]].activation_bytes;
  cuts_.push_back(layers);
  for (const model::SharedWeights& weights : shared_)
    uniform_ &= std::ssize(weights.users) == layers || !weights.is_needed_by({1, layers - 1});
}

Totals Footprint::totals(LayerRange range) const {
  Totals totals = combined(before_[range.end], before_[range.begin], std::minus{});
  totals.kv_bytes += token_bytes_;
  return totals;
}

std::uint64_t Footprint::weight_bytes(LayerRange range) const {
  if (range.empty()) return 0;
  std::uint64_t bytes = before_[range.end].weight_bytes - before_[range.begin].weight_bytes;
  for (const model::SharedWeights& weights : shared_)
    bytes += weights.is_needed_by(range) ? weights.bytes : 0;
  return bytes;
}

std::uint64_t Footprint::cache_bytes(LayerRange range, std::int64_t kv_blocks, int sequences) const {
  if (range.empty()) return 0;
  const Totals held = totals(range);
  return held.fixed_bytes + kv_blocks * kKvBlockTokens * held.kv_bytes + sequences * held.state_bytes;
}

std::uint64_t Footprint::activation_bytes(int cut) const {
  return (cut > 0 && cut < layers ? each_[cut].activation_bytes : usual_activation_bytes_) * activation_bits /
         16;
}

int Footprint::cut_at_or_before(int layer) const { return *(std::ranges::upper_bound(cuts_, layer) - 1); }
int Footprint::cut_after(int layer) const {
  return layer >= layers ? layers : *std::ranges::upper_bound(cuts_, layer);
}

Footprint footprint_of(const model::Shape& shape, model::KvType kv_type, int context) {
  const int stored = stored_kv_type(kv_type, shape);
  std::vector<LayerFootprint> each(shape.layers, {.size = {.work = 0}});
  Arithmetic arithmetic = count_weights(shape, each);
  double gathered_per_token = 0;
  for (int i = 0; i < shape.layers; ++i) {
    const llama::Layer& layer = shape.traits.layers[i];
    const double token = model::cache_bytes(layer.per_token, stored);
    const double state = model::cache_bytes(layer.per_sequence, stored);
    const double reserved = model::cache_bytes(layer.per_sequence_token, stored);
    Totals& size = each[i].size;
    size.weight_bytes = shape.layer_bytes[i];
    size.kv_bytes = std::llround(token);
    size.state_bytes =
        std::llround((1 + int{kSnapshotKinds}) * state + reserved * std::min(context, shape.context));
    size.snapshot_bytes = std::llround((int{kSnapshotKinds} - 1) * state);
    gathered_per_token = std::max(gathered_per_token, token + 2 * layer.per_token.kv_values);
    size.fixed_bytes = std::llround(model::cache_bytes(layer.per_stage, stored));
    size.work += kTypicalTokens * state;
    size.attention = token + reserved;
    each[i].activation_bytes = 2 * (i > 0 ? layer.crossing_values() : shape.traits.width);
    each[i].forbidden = layer.forbidden;
    arithmetic.state_bytes += state / shape.layers;
    arithmetic.kv_bytes += size.attention / shape.layers;
    arithmetic.attention_width += size.attention > 0 ? 1.0 * layer.attention_width / shape.layers : 0;
  }
  scale_to_mean(each, &Totals::work);
  scale_to_mean(each, &Totals::attention);
  Footprint footprint(std::move(each), shape.shared, kCellBytes);
  footprint.name = shape.name;
  footprint.weight_type = shape.weight_type;
  footprint.needs_snapshots = shape.traits.needs_snapshots;
  footprint.spans_gpus = shape.traits.spans_gpus;
  footprint.mirrors_cache = shape.traits.has_latent_cache;
  if (stored == model::kQ8_0)
    footprint.gathered_bytes =
        std::llround(gathered_per_token * llama::extra_gathered_keys(std::min(context, shape.context)));
  footprint.arithmetic = arithmetic;
  footprint.sharing = Sharing(shape);
  return footprint;
}

}  // namespace millrace::cluster
