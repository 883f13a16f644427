#include "llama/graph_traits.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "llama/weight_uses.h"

namespace millrace::llama {
namespace {

constexpr int kBatchTokens = 512;
constexpr int kExpertBatchTokens = 1024;  // Larger, since each expert gets only a few of a batch's tokens.
// A weight this small that no sample graph uses goes to every stage: a longer context may call for it.
constexpr std::int64_t kSpareValues = 1 << 14;

// Two batch sizes and two cache sizes show which tensors have a row for each token, and along which axis.
constexpr int kSequences = 3;
constexpr int kFewTokens = 7;
constexpr int kMoreTokens = 11;

// A sample graph for one size of batch and cache, with its liveness.
struct Probe {
  Probe(WeightlessModel& model, CacheShape shape, int sequences, int tokens)
      : cache(model.make_cache(shape)),
        sample((model.configure(shape, shape.cells), model.sample(*cache, sequences, tokens, shape.mtp))),
        liveness(*sample.graph, model) {}

  llama_memory_ptr cache;
  WeightlessModel::Sample sample;
  Liveness liveness;
};

void find_cut(int index, const Liveness& few, const Liveness& more, const Liveness& longer, Layer& layer) {
  layer.forbidden = few.obstacle(index);
  if (!layer.forbidden.empty()) return;
  const auto first = few.crossing(few.point(index));
  const auto second = more.crossing(more.point(index));
  const auto third = longer.crossing(longer.point(index));
  const auto forbid = [&](const char* reason) { layer = {.forbidden = reason}; };
  if (first.size() != second.size() || first.size() != third.size())
    return forbid("what crosses depends on the batch");
  for (std::size_t i = 0; i < first.size(); ++i) {
    const ggml_tensor* tensor = first[i];
    const std::int64_t values = ggml_nelements(tensor);
    // A selection holds numbers of cache cells, which mean nothing on another stage.
    if (tensor->type != GGML_TYPE_F32 || values != ggml_nelements(third[i]))
      return forbid("later layers use an earlier layer's selection of tokens");
    if (values * kMoreTokens != ggml_nelements(second[i]) * kFewTokens || !ggml_is_contiguous(tensor))
      return forbid("what crosses has no row for each token");
    std::int64_t inner = 1;
    int axis = 0;
    for (; tensor->ne[axis] == second[i]->ne[axis]; ++axis) inner *= tensor->ne[axis];
    constexpr int kTokens = kSequences * kFewTokens;
    if (tensor->ne[axis] % kTokens == 0) inner *= tensor->ne[axis] / kTokens;
    layer.crossings.push_back({inner, values / kTokens / inner});
  }
}

std::vector<CacheSize> cache_sizes(WeightlessModel& model, CacheShape shape) {
  const Probe probe(model, shape, shape.sequences, 1);
  std::vector<CacheSize> sizes(model.layers());
  for (const ggml_tensor* cache : probe.liveness.caches(model)) {
    CacheSize& size = sizes[std::min(cache_layer(cache), model.layers() - 1)];
    if (cache->type == GGML_TYPE_F16) {
      size.kv_values += static_cast<double>(ggml_nelements(cache));
    } else {
      size.other_bytes += static_cast<double>(ggml_nbytes(cache));
    }
  }
  return sizes;
}

// A layer's caches take a + b * cells + c * sequences + d * cells * sequences. Four sizes give the four
// terms.
void measure_caches(WeightlessModel& model, GraphTraits& traits) {
  // The sizes go in steps that the caches' padding and compression divide, with room for every sequence's
  // window.
  constexpr int kMoreSequences = 8;
  const int window = static_cast<int>(std::min<std::uint32_t>(model.model().hparams.n_swa, 1 << 18));
  const int cells = GGML_PAD((kMoreSequences + 1) * window + traits.batch_tokens, 1 << 15);
  const auto sizes = [&](int cell_steps, int sequence_steps) {
    return cache_sizes(model, {cell_steps * cells, 1 + sequence_steps * kMoreSequences, traits.batch_tokens});
  };
  const auto base = sizes(1, 0);
  const auto longer = sizes(2, 0);
  const auto wider = sizes(1, 1);
  const auto both = sizes(2, 1);
  for (std::size_t i = 0; i < base.size(); ++i) {
    Layer& layer = traits.layers[i];
    for (const auto part : {&CacheSize::kv_values, &CacheSize::other_bytes}) {
      const double d =
          (both[i].*part - wider[i].*part - longer[i].*part + base[i].*part) / kMoreSequences / cells;
      const double b = (longer[i].*part - base[i].*part) / cells - d;
      const double c = (wider[i].*part - base[i].*part) / kMoreSequences - d * cells;
      layer.per_sequence_token.*part = d;
      layer.per_token.*part = b;
      layer.per_sequence.*part = c;
      layer.per_stage.*part = std::max(0.0, base[i].*part - (b + d) * cells - c);
      traits.needs_snapshots |= c > 0 || d > 0;
    }
  }
}

void describe_weights(const WeightlessModel& model, std::initializer_list<const Liveness*> graphs,
                      GraphTraits& traits) {
  for (const auto& [name, tensor] : model.model().tensors_by_name) {
    traits.weights[name] = {.layer = model.layer_of(tensor).value_or(-1), .any_type = true};
  }
  std::vector<int> starts;
  for (int begin = 0, end = 1; end <= model.layers(); ++end) {
    if (end < model.layers() && !traits.layers[end].forbidden.empty()) continue;
    WeightUses uses;
    for (const Liveness* graph : graphs) {
      const int point = graph->point(begin);
      find_weight_uses(graph->nodes_between(point, point, graph->point(end)), model, uses);
    }
    for (const auto& [name, tensor] : model.model().tensors_by_name) {
      const auto use = uses.find(tensor);
      if (use == uses.end()) continue;
      Weight& weight = traits.weights[name];
      weight.used = true;
      weight.multiplied_share = std::max(weight.multiplied_share, use->second.multiplied_share);
      weight.experts |= use->second.experts;
      weight.any_type &= !use->second.otherwise && (use->second.multiplied_share > 0 || !use->second.viewed);
      if (weight.layer < 0 && std::ranges::count(weight.users, begin) == 0) weight.users.push_back(begin);
    }
    starts.push_back(std::exchange(begin, end));
  }
  for (const auto& [name, tensor] : model.model().tensors_by_name) {
    Weight& weight = traits.weights[name];
    weight.any_type &= weight.used;
    if (!weight.used && weight.layer < 0 && ggml_nelements(tensor) <= kSpareValues) weight.users = starts;
  }
}

// The last stage runs the MTP layer, and so needs that layer's weights, its cache and the embedding.
void describe_mtp(WeightlessModel& model, GraphTraits& traits) {
  constexpr int kCells = 1024;
  const Probe probe(model, {kCells, 1, 64, true}, 1, kFewTokens);
  int last = model.layers() - 1;
  while (!traits.layers[last].forbidden.empty()) --last;
  WeightUses uses;
  find_weight_uses(probe.liveness.nodes(), model, uses);
  for (const auto& [tensor, use] : uses) {
    Weight& weight = traits.weights.at(tensor->name);
    if (!weight.used) weight = {.used = true, .mtp_only = true};
    if (std::ranges::count(weight.users, last) == 0) weight.users.push_back(last);
  }
  for (const ggml_tensor* cache : probe.liveness.caches(model))
    traits.layers.back().per_token.kv_values += static_cast<double>(ggml_nelements(cache)) / kCells;
  traits.has_mtp = true;
}

// Refuses norms and biases that are not F32. llama.cpp would build such a graph, and abort only when
// computing it.
void require_float_operands(const Liveness& graph, const WeightlessModel& model, const Outline& outline) {
  for (const ggml_tensor* node : graph.nodes()) {
    if ((node->op != GGML_OP_MUL && node->op != GGML_OP_ADD) || node->src[0]->type != GGML_TYPE_F32) continue;
    const ggml_tensor* operand = storage_of(node->src[1]);
    if (operand->type == GGML_TYPE_F32 || !model.layer_of(operand)) continue;
    throw InputError("{}: tensor {} is {}, but norms and biases must be f32", outline.file, operand->name,
                     ggml_type_name(operand->type));
  }
}

}  // namespace

int Layer::crossing_values() const {
  std::int64_t values = 0;
  for (const Crossing& crossing : crossings) values += crossing.inner * crossing.outer;
  return static_cast<int>(values);
}

GraphTraits inspect(const Outline& outline) {
  WeightlessModel model(outline, {}, GGML_TYPE_F16, true);
  const llama_hparams& hparams = model.model().hparams;
  GraphTraits traits;
  traits.architecture = model.model().arch_name();
  traits.width = static_cast<int>(hparams.n_embd);
  traits.context = static_cast<int>(std::min<std::uint32_t>(hparams.n_ctx_train, 1 << 30));
  traits.shares_batches = model.model().arch != LLM_ARCH_PLAMO2;
  traits.spans_gpus = llm_arch_supports_sm_tensor(model.model().arch);
  traits.has_latent_cache = hparams.is_mla();
  traits.batch_tokens = hparams.n_expert > 0 ? kExpertBatchTokens : kBatchTokens;
  traits.layers.resize(model.layers());
  const Probe few(model, {1536, kSequences, 64}, kSequences, kFewTokens);
  const Probe more(model, {1536, kSequences, 64}, kSequences, kMoreTokens);
  const Probe longer(model, {3072, kSequences, 64}, kSequences, kFewTokens);
  const Probe decodes(model, {1536, kSequences, 64}, kSequences, 1);
  for (int i = 0; i < model.layers(); ++i) {
    if (i > 0) find_cut(i, few.liveness, more.liveness, longer.liveness, traits.layers[i]);
    traits.layers[i].attention_width =
        static_cast<int>(hparams.n_head(i) * (hparams.n_embd_head_k(i) + hparams.n_embd_head_v(i)) / 2);
    const auto block = ggml_blck_size(GGML_TYPE_Q8_0);
    traits.heads_fill_blocks &=
        hparams.n_embd_head_k(i) % block == 0 && hparams.n_embd_head_v(i) % block == 0;
  }
  ggml_cgraph* graph = few.sample.graph->get_gf();
  for (const ggml_tensor* node : std::span(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph))) {
    if (node->op == GGML_OP_GATED_DELTA_NET) traits.delta_size = static_cast<int>(node->src[2]->ne[0]);
  }
  require_float_operands(few.liveness, model, outline);
  describe_weights(model, {&few.liveness, &decodes.liveness}, traits);
  measure_caches(model, traits);
  if (model.has_mtp()) describe_mtp(model, traits);
  describe_tensor_split(model.model(), traits);
  traits.computes_window =
      hparams.n_swa > 0 && (hparams.is_swa_any() || model.model().arch == LLM_ARCH_MOSHI);
  traits.needs_snapshots |= traits.computes_window;
  return traits;
}

std::map<std::string, std::array<std::int64_t, 4>> possible_tensors(const Outline& outline) {
  const llama_model_ptr model = load_without_weights(outline, {}, true);
  std::map<std::string, std::array<std::int64_t, 4>> tensors;
  for (const auto& [name, tensor] : model->tensors_by_name) tensors[name] = std::to_array(tensor->ne);
  return tensors;
}

}  // namespace millrace::llama
