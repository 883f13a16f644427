#include "llama/liveness.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "ggml-impl.h"

namespace millrace::llama {
namespace {

constexpr int kNever = std::numeric_limits<int>::max();

ggml_tensor* without_views(ggml_tensor* tensor) {
  while (is_view(tensor)) tensor = tensor->src[0];
  return tensor;
}

}  // namespace

int cache_layer(const ggml_tensor* tensor) {
  const std::string_view name = tensor->name;
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  int layer = -1;
  if (stem.ends_with("_l")) std::from_chars(name.data() + stem.size(), name.data() + name.size(), layer);
  return layer;
}

Liveness::Liveness(llm_graph_result& graph, const WeightlessModel& model)
    : first_use_(model.layers(), kNever), last_use_(model.layers(), -1) {
  ggml_context* arena = graph.get_ctx();
  for (ggml_tensor* t = ggml_get_first_tensor(arena); t != nullptr; t = ggml_get_next_tensor(arena, t)) {
    values_.push_back({t, (t->flags & GGML_TENSOR_FLAG_INPUT) != 0 ? kInput : 0});
  }
  if (place(values_.back().tensor) + 1 != std::ssize(values_)) throw Error("llama.cpp's graph has gaps");
  for (ggml_tensor* node : std::span(graph.get_gf()->nodes, graph.get_gf()->n_nodes)) {
    if (place(node) >= 0 && (node->flags & GGML_TENSOR_FLAG_COMPUTE) != 0) follow(node, model);
  }

  live_.resize(values_.size() + 2);
  for (int at = 0; at < std::ssize(values_); ++at) {
    if (values_[at].last_use <= at || !can_cross(values_[at])) continue;
    ++live_[at + 1];
    --live_[values_[at].last_use + 1];
  }
  std::partial_sum(live_.begin(), live_.end(), live_.begin());
}

void Liveness::follow(ggml_tensor* node, const WeightlessModel& model) {
  nodes_.push_back(node);
  const int at = place(node);
  int& sources = values_[at].sources;
  for (ggml_tensor* source : node->src) {
    if (source == nullptr) continue;
    if (place(source) >= 0) sources |= values_[place(source)].sources;
    if (!is_stored(source)) {
      int& last_use = values_[place(without_views(source))].last_use;
      last_use = std::max(last_use, at);
      continue;
    }
    const std::optional<int> weight = model.layer_of(storage_of(source));
    const int layer = std::min(weight ? *weight : cache_layer(storage_of(source)), model.layers() - 1);
    sources |= !weight && layer >= 0 ? kCache : kWeight;
    if (layer < 0 || is_view(node)) continue;
    first_use_[layer] = std::min(first_use_[layer], at);
    last_use_[layer] = std::max(last_use_[layer], at);
  }
  const bool in_place = node->view_src != nullptr && !is_view(node) && !is_stored(node);
  if (in_place) values_[place(node->view_src)].sources |= sources;
}

int Liveness::place(const ggml_tensor* tensor) const {
  const auto offset =
      reinterpret_cast<std::intptr_t>(tensor) - reinterpret_cast<std::intptr_t>(values_[0].tensor);
  return offset >= 0 && offset < std::ssize(values_) * stride_ ? static_cast<int>(offset / stride_) : -1;
}

std::set<ggml_tensor*> Liveness::caches(const WeightlessModel& model) const {
  std::set<ggml_tensor*> caches;
  for (const ggml_tensor* node : nodes_) {
    for (ggml_tensor* source : node->src) {
      if (source == nullptr || !is_stored(source) || model.layer_of(storage_of(source))) continue;
      if (cache_layer(storage_of(source)) >= 0) caches.insert(storage_of(source));
    }
  }
  return caches;
}

bool Liveness::can_cross(const Value& value) const {
  return value.is_activation() && !is_view(value.tensor) && !is_stored(value.tensor);
}

std::pair<int, int> Liveness::gap(int layer) const {
  return {*std::max_element(last_use_.begin(), last_use_.begin() + layer),
          *std::min_element(first_use_.begin() + layer, first_use_.end())};
}

std::string Liveness::obstacle(int layer) const {
  const auto [before, after] = gap(layer);
  if (before < 0 || after == kNever) return "the layers share their weights";
  if (before < after) return {};
  return (values_[before].sources & kCache) != 0 &&
                 std::ranges::any_of(values_[before].tensor->src,
                                     [&](ggml_tensor* source) {
                                       return source && is_stored(source) &&
                                              cache_layer(storage_of(source)) >= 0;
                                     })
             ? "later layers read an earlier layer's KV"
             : "later layers use an earlier layer's weights";
}

int Liveness::point(int layer) const {
  if (layer == 0) return 0;
  if (layer == std::ssize(last_use_)) return static_cast<int>(values_.size());
  if (const std::string why = obstacle(layer); !why.empty())
    throw Error("the model cannot be cut before layer {}: {}", layer, why);
  const auto [before, after] = gap(layer);
  return static_cast<int>(std::min_element(live_.begin() + before + 1, live_.begin() + after + 1) -
                          live_.begin());
}

std::vector<ggml_tensor*> Liveness::crossing(int point) const {
  std::vector<ggml_tensor*> tensors;
  for (const Value& value : std::span(values_).first(point)) {
    if (value.last_use >= point && can_cross(value)) tensors.push_back(value.tensor);
  }
  return tensors;
}

std::vector<ggml_tensor*> Liveness::nodes_between(int held, int entry, int end) const {
  std::vector<bool> received(values_.size());
  for (const ggml_tensor* tensor : crossing(entry)) received[place(tensor)] = true;
  std::vector<bool> needed(values_.size());
  std::vector<ggml_tensor*> kept;
  for (ggml_tensor* node : std::views::reverse(nodes_)) {
    const int at = place(node);
    const Value& value = values_[at];
    const bool writes_cache = is_stored(node) && !is_view(node);
    const bool own = at >= entry && at < end && (writes_cache || (value.is_activation() && !is_stored(node)));
    const bool moves_state = at >= held && at < entry && writes_cache && (value.sources & kWeight) == 0;
    if (received[at] || !(needed[at] || own || moves_state)) continue;
    kept.push_back(node);
    for (const ggml_tensor* source : node->src) {
      if (source != nullptr && place(source) >= 0) needed[place(source)] = true;
    }
  }
  std::ranges::reverse(kept);
  return kept;
}

}  // namespace millrace::llama
