#include "engine/layer_samples.h"

#include <format>
#include <map>
#include <tuple>
#include <utility>

namespace millrace::engine {
namespace {

constexpr std::size_t kMostSamples = 4;  // Rarer kinds of layer are priced by their bytes.

// Layers are of one kind if they have the same tensors, in the same types, and the same sort of cache.
using LayerKind =
    std::tuple<std::vector<std::tuple<std::string, int, model::Dims>>, std::uint64_t, std::uint64_t>;

std::vector<LayerKind> kinds_of(const model::Shape& shape, const cluster::Footprint& model) {
  std::vector<LayerKind> kinds;
  kinds.reserve(shape.layers);
  for (int layer = 0; layer < shape.layers; ++layer) {
    const cluster::Totals size = model.totals({layer, layer + 1});
    kinds.push_back({{}, size.kv_bytes, size.state_bytes});
    const std::string prefix = std::format("blk.{}.", layer);
    for (const model::Tensor& tensor : shape.tensors) {
      if (tensor.name.starts_with(prefix))
        std::get<0>(kinds.back()).emplace_back(tensor.name.substr(prefix.size()), tensor.type, tensor.dims);
    }
  }
  return kinds;
}

}  // namespace

std::vector<LayerSample> choose_samples(const model::Shape& shape, const cluster::Footprint& model,
                                        std::uint64_t bytes) {
  const std::vector<LayerKind> kinds = kinds_of(shape, model);
  std::map<LayerKind, LayerSample> untimed;
  for (int layer = 0; layer < shape.layers; ++layer) {
    untimed[kinds[layer]].work += model.totals({layer, layer + 1}).work;
    untimed[kinds[layer]].attention += model.totals({layer, layer + 1}).attention;
  }
  const std::vector<int>& cuts = model.cuts();
  const auto add_untimed = [&](LayerRange layers, std::map<LayerKind, LayerSample>& from) {
    LayerSample sample{layers};
    for (int layer = layers.begin; layer < layers.end; ++layer) {
      const LayerSample kind = std::exchange(from[kinds[layer]], {});
      sample.work += kind.work;
      sample.attention += kind.attention;
    }
    return sample;
  };
  std::vector<LayerSample> samples;
  while (samples.size() < kMostSamples) {
    std::size_t first = 0;
    std::tuple<bool, double, bool> best;
    for (std::size_t i = 0; i + 2 < cuts.size(); ++i) {
      auto copy = untimed;
      const LayerSample gain = add_untimed({cuts[i], cuts[i + 1]}, copy);
      const std::tuple rank(samples.empty() && gain.attention > 1e-9, gain.work / gain.layers.size(), i > 0);
      if (rank > best) std::tie(first, best) = std::tie(i, rank);
    }
    if (!samples.empty() && std::get<1>(best) == 0) break;
    std::size_t end = first + 1;
    while (end + 2 < cuts.size() && model.weight_bytes({cuts[first], cuts[end + 1]}) <= bytes) ++end;
    samples.push_back(add_untimed({cuts[first], cuts[end]}, untimed));
  }
  LayerSample last = add_untimed({cuts[cuts.size() - 2], cuts.back()}, untimed);
  last.work = 0;
  if (last.attention > 1e-9 && samples[0].attention <= 1e-9) samples.push_back(last);
  return samples;
}

}  // namespace millrace::engine
