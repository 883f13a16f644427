#include "llama/all_reduce.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"
#include "llama/liveness.h"

namespace millrace::llama {
namespace {

template <typename Value>
std::span<Value> values_of(const ggml_tensor* tensor) {
  return {static_cast<Value*>(tensor->data), static_cast<std::size_t>(ggml_nelements(tensor))};
}

void all_reduce_over_group(ggml_tensor* total, int thread, int /*threads*/, void* group) {
  if (thread == 0)
    static_cast<Group*>(group)->all_reduce(values_of<float>(total->src[0]), values_of<float>(total));
}

// Turns token ids into rows of this member's shard of the embedding. A token that another member holds gets
// row 0, whose values are dropped later.
void number_own_rows(ggml_tensor* numbers, int thread, int /*threads*/, void* rows) {
  if (thread != 0) return;
  const Interval own = *static_cast<const Interval*>(rows);
  std::ranges::transform(
      values_of<std::int32_t>(numbers->src[0]), values_of<std::int32_t>(numbers).begin(),
      [&](std::int32_t token) {
        return static_cast<std::int32_t>(token >= own.begin && token < own.end ? token - own.begin : 0);
      });
}

void keep_own_rows(ggml_tensor* kept, int thread, int threads, void* rows) {
  const Interval own = *static_cast<const Interval*>(rows);
  const auto tokens = values_of<std::int32_t>(kept->src[1]);
  const auto width = static_cast<std::size_t>(kept->ne[0]);
  for (std::size_t i = thread; i < tokens.size(); i += threads) {
    const auto row = values_of<float>(kept).subspan(i * width, width);
    std::ranges::fill(row, 0.0F);
    if (tokens[i] >= own.begin && tokens[i] < own.end)
      std::copy_n(&values_of<float>(kept->src[0])[i * width], width, row.begin());
  }
}

// Copies a graph's nodes in order, tracks which hold partial sums, and inserts all-reduces where they are
// needed.
class Reducer {
 public:
  Reducer(ggml_context* arena, const Shards& shards, Group& group)
      : arena_(arena), shards_(shards), group_(group) {}

  void take(ggml_tensor* node) {
    const bool stays_partial = passes_terms(node);
    for (ggml_tensor*& source : node->src) {
      if (!stays_partial && is_partial(source)) source = total_of(source);
    }
    if (stays_partial) partials_.insert(node);
    if (const auto found = shards_.find(node->src[0]); found != shards_.end()) {
      const auto& [split, shard] = found->second;
      if (node->op == GGML_OP_GET_ROWS) look_up(node, shard.pieces[0]);
      if ((node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) && split->axis == 0)
        multiply(node, shard);
    }
    nodes.push_back(node);
  }

  [[nodiscard]] bool is_partial(const ggml_tensor* tensor) const { return partials_.contains(tensor); }

  std::vector<ggml_tensor*> nodes;

 private:
  [[nodiscard]] bool passes_terms(const ggml_tensor* node) const {
    if (!is_partial(node->src[0])) return false;
    if (node->op == GGML_OP_ADD) return is_partial(node->src[1]);
    // ADD_ID may act on a partial sum, since only the leader has the experts' biases and so they are added
    // once.
    const bool linear = is_view(node) || node->op == GGML_OP_CONT || node->op == GGML_OP_MUL ||
                        node->op == GGML_OP_GET_ROWS || node->op == GGML_OP_ADD_ID;
    return linear && !is_partial(node->src[1]);
  }

  ggml_tensor* custom(const ggml_tensor* like, std::vector<ggml_tensor*> sources, ggml_custom_op_t run,
                      const void* argument) {
    return ggml_custom_4d(arena_, like->type, like->ne[0], like->ne[1], like->ne[2], like->ne[3],
                          sources.data(), static_cast<int>(sources.size()), run, GGML_N_TASKS_MAX,
                          const_cast<void*>(argument));
  }

  ggml_tensor* total_of(ggml_tensor* partial) {
    ggml_tensor*& total = totals_[partial];
    if (total != nullptr) return total;
    if (!ggml_is_contiguous(partial)) partial = nodes.emplace_back(ggml_cont(arena_, partial));
    return total = nodes.emplace_back(custom(partial, {partial}, all_reduce_over_group, &group_));
  }

  void look_up(ggml_tensor* node, const Interval& own) {
    ggml_tensor* tokens = node->src[1];
    ggml_tensor* numbers = nodes.emplace_back(custom(tokens, {tokens}, number_own_rows, &own));
    ggml_tensor* rows = nodes.emplace_back(ggml_get_rows(arena_, node->src[0], numbers));
    ggml_tensor* kept = nodes.emplace_back(custom(node, {rows, tokens}, keep_own_rows, &own));
    const ggml_tensor* total = custom(node, {kept}, all_reduce_over_group, &group_);
    node->op = total->op;
    std::ranges::copy(total->op_params, node->op_params);
    std::ranges::copy(total->src, node->src);
  }

  void multiply(ggml_tensor* node, const Shard& shard) {
    partials_.insert(node);
    if (shard.before + shard.after == 0) return;
    node->src[1] = nodes.emplace_back(ggml_pad_ext(arena_, node->src[1], static_cast<int>(shard.before),
                                                   static_cast<int>(shard.after), 0, 0, 0, 0, 0, 0));
  }

  ggml_context* arena_;
  const Shards& shards_;
  Group& group_;
  std::unordered_set<const ggml_tensor*> partials_;
  std::unordered_map<const ggml_tensor*, ggml_tensor*> totals_;
};

}  // namespace

void add_all_reduces(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                     const std::vector<ggml_tensor*>& outputs, const Shards& shards, Group& group) {
  Reducer reducer(arena, shards, group);
  for (ggml_tensor* node : nodes) reducer.take(node);
  if (std::ranges::any_of(outputs, [&](const ggml_tensor* output) { return reducer.is_partial(output); }))
    throw Error("a group cannot end its stage at this layer");
  nodes = std::move(reducer.nodes);
}

}  // namespace millrace::llama
