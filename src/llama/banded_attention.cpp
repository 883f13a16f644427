#include "llama/banded_attention.h"

#include <algorithm>
#include <numeric>

#include "ggml-impl.h"
#include "llama/liveness.h"

namespace millrace::llama {
namespace {

constexpr ggml_fp16_t kSeen = 0;
constexpr ggml_fp16_t kHidden = 0xfc00;  // Minus infinity.

// Places among an attention node's sources, and among its parameters.
constexpr int kQueries = 0;
constexpr int kKeys = 1;
constexpr int kValues = 2;
constexpr int kMask = 3;
constexpr int kSinks = 4;
constexpr int kCellLists = 5;
constexpr int kMostSparseKeys = 4;

ggml_tensor* new_input(ggml_context* arena, ggml_type type, std::array<std::int64_t, 4> dims) {
  ggml_tensor* input = ggml_new_tensor(arena, type, GGML_MAX_DIMS, dims.data());
  ggml_set_input(input);
  return input;
}

// Views a tensor's bytes as another type. `strides` are those of the second and later dimensions.
ggml_tensor* reinterpreted(ggml_context* arena, ggml_tensor* bytes, ggml_type type,
                           std::array<std::int64_t, 4> dims, std::array<std::size_t, 3> strides,
                           std::size_t offset) {
  ggml_tensor* view = ggml_view_1d(arena, bytes, 0, offset);
  view->type = type;
  view->nb[0] = ggml_type_size(type);
  std::ranges::copy(dims, view->ne);
  std::ranges::copy(strides, view->nb + 1);
  return view;
}

// Cells are copied as words, which every back end can do without converting them.
ggml_tensor* gather(ggml_context* arena, ggml_tensor* cache, ggml_tensor* cells) {
  const auto words = static_cast<std::int64_t>(cache->nb[1] / sizeof(std::int32_t));
  return ggml_get_rows(arena,
                       reinterpreted(arena, cache, GGML_TYPE_I32, {words, cache->ne[1], 1, 1},
                                     {cache->nb[1], cache->nb[2], cache->nb[2]}, 0),
                       cells);
}

// Whether `tensor` is a view of a cache's own bytes, with a row for each cell.
bool is_plain_view(ggml_tensor* tensor) {
  const ggml_tensor* cache = storage_of(tensor);
  return cache->op == GGML_OP_NONE && cache_layer(cache) >= 0 && tensor->nb[1] == cache->nb[1] &&
         cache->nb[1] % sizeof(std::int32_t) == 0;
}

}  // namespace

std::optional<Reach> reach_for(const llm_graph_result& graph, bool lists_cells) {
  const Masks masks(graph);
  std::optional<Reach> reach;
  for (const ggml_tensor* node : std::span(graph.get_gf()->nodes, graph.get_gf()->n_nodes)) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) {
      const auto is_mask = [&](const ggml_tensor* source) { return masks.cache_of(source) != nullptr; };
      if (std::ranges::any_of(node->src, is_mask)) return std::nullopt;
      continue;
    }
    if (masks.cache_of(node->src[kMask]) == nullptr || !is_plain_view(node->src[kKeys]) ||
        !is_plain_view(node->src[kValues]) || node->op_params[kMostSparseKeys] != 0) {
      return std::nullopt;
    }
    reach = node->src[kKeys]->type != GGML_TYPE_F16 ? Reach::kAlwaysGathered
            : lists_cells                           ? Reach::kListed
                                                    : Reach::kGathered;
  }
  return reach;
}

int BandedAttention::added_tensors(const Bands& bands) {
  return 8 + 12 * static_cast<int>(bands.bands.size());
}

BandedAttention::BandedAttention(ggml_context* arena, Bands bands, int batch_tokens, Reach reach)
    : arena_(arena), bands_(std::move(bands)), reach_(reach) {
  int rows = 0;
  for (const Band& band : bands_.bands) {
    Inputs& inputs =
        inputs_.emplace_back(new_input(arena, GGML_TYPE_F16, {band.keys, band.tokens, 1, band.lanes}));
    inputs.first_row = std::exchange(rows, rows + band.lanes * band.tokens);
    if (band.first_cell) continue;
    inputs.cells = reach == Reach::kListed
                       ? new_input(arena, GGML_TYPE_I32, {band.keys, band.lanes, 1, 1})
                       : new_input(arena, GGML_TYPE_I32, {std::int64_t{band.keys} * band.lanes, 1, 1, 1});
  }
  if (bands_.in_order) return;
  tokens_of_rows_ = new_input(arena, GGML_TYPE_I32, {rows, 1, 1, 1});
  rows_of_tokens_ = new_input(arena, GGML_TYPE_I32, {batch_tokens, 1, 1, 1});
}

// `queries` is [head size, heads, rows of all bands].
ggml_tensor* BandedAttention::attend(const ggml_tensor& node, ggml_tensor* queries, const Band& band,
                                     const Inputs& inputs) const {
  ggml_tensor* keys = node.src[kKeys];
  ggml_tensor* values = node.src[kValues];
  const bool has_lists = inputs.cells != nullptr && reach_ == Reach::kListed;
  if (!has_lists) {
    const auto rows_for = [&](ggml_tensor* whole) {
      return band.first_cell ? storage_of(whole) : gather(arena_, storage_of(whole), inputs.cells);
    };
    const auto part_of = [&](const ggml_tensor* whole, ggml_tensor* rows) {
      return reinterpreted(arena_, rows, whole->type, {whole->ne[0], band.keys, whole->ne[2], band.lanes},
                           {whole->nb[1], whole->nb[2], whole->nb[1] * band.keys},
                           whole->view_offs + whole->nb[1] * band.first_cell.value_or(0));
    };
    ggml_tensor* key_rows = rows_for(keys);
    // With MLA, the values are a part of the keys.
    values = part_of(values, storage_of(values) == storage_of(keys) ? key_rows : rows_for(values));
    keys = part_of(keys, key_rows);
  }
  ggml_tensor* own =
      ggml_view_4d(arena_, queries, queries->ne[0], queries->ne[1], band.tokens, band.lanes, queries->nb[1],
                   queries->nb[2], queries->nb[2] * band.tokens, queries->nb[2] * inputs.first_row);
  ggml_tensor* result =
      ggml_new_tensor_4d(arena_, GGML_TYPE_F32, node.ne[0], node.ne[1], band.tokens, band.lanes);
  result->op = GGML_OP_FLASH_ATTN_EXT;
  std::ranges::copy(node.op_params, result->op_params);
  result->src[kQueries] = ggml_permute(arena_, own, 0, 2, 1, 3);
  result->src[kKeys] = keys;
  result->src[kValues] = values;
  result->src[kMask] = inputs.mask;
  result->src[kSinks] = node.src[kSinks];
  result->src[kCellLists] = has_lists ? inputs.cells : nullptr;
  return ggml_reshape_2d(arena_, result, node.ne[0] * node.ne[1], std::int64_t{band.tokens} * band.lanes);
}

ggml_tensor* BandedAttention::concatenated(std::span<ggml_tensor* const> parts) const {
  if (parts.size() == 1) return parts[0];
  const std::size_t half = parts.size() / 2;
  return ggml_concat(arena_, concatenated(parts.first(half)), concatenated(parts.subspan(half)), 1);
}

void BandedAttention::replace(ggml_tensor* node) {
  ggml_tensor* queries = ggml_permute(arena_, node->src[kQueries], 0, 2, 1, 3);
  if (!bands_.in_order) {
    if (!ggml_is_contiguous(queries)) queries = ggml_cont(arena_, queries);
    ggml_tensor* rows = ggml_reshape_2d(arena_, queries, queries->ne[0] * queries->ne[1], queries->ne[2]);
    queries = ggml_reshape_3d(arena_, ggml_get_rows(arena_, rows, tokens_of_rows_), queries->ne[0],
                              queries->ne[1], tokens_of_rows_->ne[0]);
  }
  std::vector<ggml_tensor*> parts;
  parts.reserve(inputs_.size());
  for (std::size_t i = 0; i < inputs_.size(); ++i)
    parts.push_back(attend(*node, queries, bands_.bands[i], inputs_[i]));
  // The node takes over the last operator, so that whatever reads it still does. Its bytes lie as before.
  const ggml_tensor* last =
      bands_.in_order ? parts[0]->src[0] : ggml_get_rows(arena_, concatenated(parts), rows_of_tokens_);
  node->op = last->op;
  std::ranges::copy(last->ne, node->ne);
  std::ranges::copy(last->nb, node->nb);
  std::ranges::copy(last->src, node->src);
  std::ranges::copy(last->op_params, node->op_params);
}

// Fills one lane's mask and list of cells. A query that saw no key would give NaN, so each padding query sees
// the lane's first key.
void BandedAttention::fill_lane(std::size_t band_index, int place,
                                std::span<const Visibility::Token> tokens) const {
  const Band& band = bands_.bands[band_index];
  const Inputs& inputs = inputs_[band_index];
  const int begin = tokens.front().begin;
  const std::span cells(tokens.front().cells + (begin - tokens.front().first), tokens.back().end - begin);
  if (inputs.cells != nullptr) {
    std::int32_t* list = static_cast<std::int32_t*>(inputs.cells->data) + std::int64_t{place} * band.keys;
    std::fill(std::ranges::copy(cells, list).out, list + band.keys, reach_ == Reach::kListed ? -1 : cells[0]);
  }
  for (int i = 0; i < band.tokens; ++i) {
    ggml_fp16_t* row =
        static_cast<ggml_fp16_t*>(inputs.mask->data) + (std::int64_t{place} * band.tokens + i) * band.keys;
    const bool is_real = i < std::ssize(tokens);
    const int from = is_real ? tokens[i].begin - begin : 0;
    const int to = is_real ? tokens[i].end - begin : 1;
    if (!band.first_cell) {
      std::fill(row, row + from, kHidden);
      std::fill(row + from, row + to, kSeen);
      std::fill(row + to, row + band.keys, kHidden);
      continue;
    }
    const auto mark = [&](int first, int end, ggml_fp16_t value) {
      for (const std::int32_t cell : cells.subspan(first, end - first)) row[cell - *band.first_cell] = value;
    };
    if (is_real && i > 0) {
      std::copy_n(row - band.keys, band.keys, row);
      mark(tokens[i - 1].begin - begin, from, kHidden);
      mark(to - 1, to, kSeen);
    } else {
      std::fill_n(row, band.keys, kHidden);
      mark(from, to, kSeen);
    }
  }
}

void BandedAttention::set_inputs(const LaneAssignment& lane_assignment) const {
  if (inputs_[0].mask->data == nullptr) return;  // None of the stage's layers uses this cache.
  const std::span<const Visibility::Token> tokens = lane_assignment.visibility.tokens;
  const auto indices = [](const ggml_tensor* tensor) {
    const std::span all(static_cast<std::int32_t*>(tensor != nullptr ? tensor->data : nullptr),
                        tensor != nullptr ? tensor->ne[0] : 0);
    std::ranges::fill(all, 0);
    return all;
  };
  const std::span tokens_of_rows = indices(tokens_of_rows_);
  const std::span rows_of_tokens = indices(rows_of_tokens_);
  std::vector<int> taken(inputs_.size());
  for (std::size_t i = 0; i < lane_assignment.lanes.size(); ++i) {
    const Lane& lane = lane_assignment.lanes[i];
    const auto [band, place] = lane_assignment.lane_positions[i];
    fill_lane(band, place, tokens.subspan(lane.first, lane.tokens));
    ++taken[band];
    if (bands_.in_order) continue;
    const int row = inputs_[band].first_row + place * bands_.bands[band].tokens;
    std::iota(&tokens_of_rows[row], &tokens_of_rows[row] + lane.tokens, lane.first);
    std::iota(&rows_of_tokens[lane.first], &rows_of_tokens[lane.first] + lane.tokens, row);
  }
  for (std::size_t band = 0; band < inputs_.size(); ++band) {
    const std::int32_t any_cell = bands_.bands[band].first_cell.value_or(0);
    const Visibility::Token padding{&any_cell, 0, 0, 1};
    for (int place = taken[band]; place < bands_.bands[band].lanes; ++place)
      fill_lane(band, place, {&padding, 1});
  }
}

}  // namespace millrace::llama
