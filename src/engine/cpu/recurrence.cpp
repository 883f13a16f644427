#include "engine/cpu/recurrence.h"

#include <cstring>

#include "base/error.h"

namespace millrace::engine::cpu {
namespace {

TokenRows token_rows(const ggml_tensor* tensor, std::int64_t head, std::int64_t sequence,
                     std::int64_t sequences) {
  return {row_at(tensor, head % tensor->ne[1], 0, sequence / (sequences / tensor->ne[3])),
          tensor->nb[2] / sizeof(float)};
}

// The token rows of one sequence in a transposed tensor, from `channel` on.
TokenRows rows_of(const ggml_tensor* in, std::int64_t channel, std::int64_t sequence) {
  return {row_at(in, channel, sequence), in->nb[0] / sizeof(float)};
}

// llama.cpp gathers a batch's states from the cache, and afterwards copies the new ones to a run of its rows.
// Other sequences' states that lie among them are gathered too, and copied to the rows after that run. Most
// states are in their row already, and need no copy at all.
struct StatesInPlace {
  ggml_tensor* gather = nullptr;
  ggml_tensor* run = nullptr;

  [[nodiscard]] const float* cached(std::int64_t row) const {
    return row_at(gather->src[0], static_cast<const std::int32_t*>(gather->src[1]->data)[row]);
  }
  [[nodiscard]] bool stays(std::int64_t row) const {
    return gather != nullptr && cached(row) == row_at(run, row);
  }
};

// The copy of the other sequences' states, which follows the gather and some views.
ggml_tensor* copy_of_others(const GraphEditor& graph, const ggml_tensor* gather) {
  ggml_tensor* node = graph.after(gather);
  while (node != nullptr && node->op == GGML_OP_VIEW) node = graph.after(node);
  return node != nullptr && node->op == GGML_OP_CPY && node->src[0]->view_src == gather ? node : nullptr;
}

StatesInPlace skip_copies(GraphEditor& graph, const ggml_tensor* node, std::size_t out_bytes) {
  const ggml_tensor* states = node->src[5];
  ggml_tensor* gather = states->view_src;
  const ggml_tensor* fresh = graph.ahead(1);
  ggml_tensor* run = graph.ahead(2);
  const ggml_tensor* copy = graph.ahead(3);
  // The gather's other reader moves the states of sequences that are not in the batch.
  const bool usual = gather != nullptr && gather->op == GGML_OP_GET_ROWS && is_floats(gather->src[0]) &&
                     states->view_offs == 0 && graph.is_read_by(gather, 2) && graph.is_read_by(states, 1) &&
                     graph.is_read_by(states->src[0], 1) && copy != nullptr && copy->op == GGML_OP_CPY &&
                     copy->src[0] == fresh && copy->src[1] == run && graph.is_read_by(copy, 0) &&
                     fresh->view_src == node && fresh->view_offs == out_bytes && graph.is_read_by(fresh, 1) &&
                     run->view_src == gather->src[0]->view_src && run->ne[0] == gather->ne[0];
  ggml_tensor* others = usual ? copy_of_others(graph, gather) : nullptr;
  if (others == nullptr) return {};
  const StatesInPlace in_place{gather, run};
  graph.remove(copy);
  graph.remove(fresh);
  graph.become(gather, {gather->src[0], gather->src[1], run},
               [in_place](const ggml_tensor* out, Share share) {
                 const std::int64_t first = share.begin(out->ne[0]);
                 for (std::int64_t row = 0; row < out->ne[1]; ++row) {
                   if (!in_place.stays(row))
                     std::copy(in_place.cached(row) + first, in_place.cached(row) + share.end(out->ne[0]),
                               row_at(out, row) + first);
                 }
               });
  graph.become(others, {others->src[0], others->src[1], gather->src[1]},
               [in_place](const ggml_tensor* out, Share share) {
                 const std::int64_t first = share.begin(out->ne[0]);
                 for (std::int64_t row = 0; row < out->ne[1]; ++row) {
                   const float* from = row_at(out->src[0], row);
                   if (!in_place.stays(in_place.run->ne[1] + row))
                     std::copy(from + first, from + share.end(out->ne[0]), row_at(out, row) + first);
                 }
               });
  return in_place;
}

}  // namespace

void replace_delta_rule(GraphEditor& graph, ggml_tensor* node) {
  const ggml_tensor* values = node->src[2];
  const std::int64_t size = values->ne[0];
  if (!takes_delta_rule(size)) return;
  MILLRACE_CHECK(node->op_params[0] == 1);  // Only the last token's state is wanted.
  const StatesInPlace in_place = skip_copies(graph, node, ggml_nelements(values) * sizeof(float));
  GraphEditor::Sources sources{};
  std::copy_n(node->src, 6, sources.begin());
  sources[6] = in_place.gather != nullptr ? in_place.gather->src[1] : nullptr;
  sources[7] = in_place.run;
  graph.become(node, sources, [=, &kernels = graph.kernels](const ggml_tensor* out, Share share) {
    const auto [_, heads, tokens, sequences] = values->ne;
    for (std::int64_t task = share.begin(heads * sequences); task < share.end(heads * sequences); ++task) {
      const std::int64_t head = task % heads;
      const std::int64_t sequence = task / heads;
      const auto rows = [&, sequences = sequences](int source) {
        return token_rows(out->src[source], head, sequence, sequences);
      };
      float* to = in_place.run != nullptr ? row_at(in_place.run, sequence) + head * size * size
                                          : floats(out) + ggml_nelements(values) + task * size * size;
      kernels.delta_rule({.queries = rows(0),
                          .keys = rows(1),
                          .values = rows(2),
                          .log_decays = rows(3),
                          .rates = rows(4),
                          .out = {floats(out) + (sequence * tokens * heads + head) * size,
                                  static_cast<std::size_t>(heads * size)},
                          .from = in_place.stays(sequence) ? to : floats(out->src[5]) + task * size * size,
                          .to = to,
                          .size = static_cast<int>(size),
                          .tokens = static_cast<int>(tokens),
                          .decay_by_key = out->src[3]->ne[0] > 1});
    }
  });
}

void replace_convolution(GraphEditor& graph, ggml_tensor* node) {
  ggml_tensor* joined = node->src[0];
  ggml_tensor* weights = node->src[1];
  const std::int64_t kept = weights->ne[0] - 1;
  if (joined->op != GGML_OP_CONCAT || joined->op_params[0] != 0 || kept >= kMostTaps || !is_floats(weights))
    return;
  ggml_tensor* history = joined->src[0];
  ggml_tensor* in = joined->src[1];  // Transposed: [sequence][channel][token].
  // The history must be a copy, since the cache has the next one by now.
  if (history->view_src == nullptr || history->view_src->op != GGML_OP_GET_ROWS || !is_floats(history) ||
      history->ne[0] != kept || in->nb[1] != sizeof(float))
    return;
  const std::int64_t tokens = in->ne[0];
  const std::int64_t channels = in->ne[1];

  // The other reader of `joined` is the view of its end, which is the next batch's history.
  const ggml_tensor* end = graph.after(joined);
  if (graph.is_read_by(joined, 2) && end != nullptr && end->op == GGML_OP_VIEW && end->src[0] == joined &&
      end->view_offs == tokens * sizeof(float) && end->ne[0] == kept && end->nb[1] == joined->nb[1]) {
    graph.become(joined, {history, in}, [=](const ggml_tensor* out, Share share) {
      for (std::int64_t sequence = 0; sequence < out->ne[2]; ++sequence) {
        for (std::int64_t time = tokens; time < tokens + kept; ++time) {
          const float* from = time < kept ? row_at(history, 0, sequence) + time
                                          : rows_of(in, 0, sequence)[static_cast<int>(time - kept)];
          const std::int64_t step = time < kept ? kept : 1;
          float* to = row_at(out, 0, sequence) + time;
          for (std::int64_t c = share.begin(channels), last = share.end(channels); c < last; ++c)
            to[c * (tokens + kept)] = from[c * step];
        }
      }
    });
  }

  ggml_tensor* bias = graph.absorb(node, GGML_OP_ADD, is_row_for);
  const bool silu = graph.absorb_unary(node, GGML_UNARY_OP_SILU);
  graph.become(
      node, {history, in, weights, bias}, [=, &kernels = graph.kernels](const ggml_tensor* out, Share share) {
        const std::int64_t tiles = (channels + kConvolutionChannels - 1) / kConvolutionChannels;
        for (std::int64_t task = share.begin(tiles * out->ne[2]); task < share.end(tiles * out->ne[2]);
             ++task) {
          const std::int64_t first = task % tiles * kConvolutionChannels;
          const std::int64_t sequence = task / tiles;
          kernels.convolve(
              {.weights = row_at(weights, first),
               .history = row_at(history, first, sequence),
               .bias = bias != nullptr ? floats(bias) + first : nullptr,
               .in = rows_of(in, first, sequence),
               .out = {row_at(out, 0, sequence) + first, out->nb[1] / sizeof(float)},
               .channels = static_cast<int>(std::min<std::int64_t>(kConvolutionChannels, channels - first)),
               .taps = static_cast<int>(kept + 1),
               .tokens = static_cast<int>(tokens),
               .silu = silu});
        }
      });
}

}  // namespace millrace::engine::cpu
