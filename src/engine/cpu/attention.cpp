#include "engine/cpu/attention.h"

#include <atomic>
#include <optional>
#include <utility>

#include "engine/cpu/packing.h"

namespace millrace::engine::cpu {
namespace {

// Places in op_params.
constexpr int kScale = 0;
constexpr int kBias = 1;
constexpr int kCap = 2;

CacheRows head_rows(const ggml_tensor* cache, int head) {
  return {static_cast<const std::byte*>(cache->data) + head * cache->nb[2], cache->nb[1], cache->nb[2],
          static_cast<int>(cache->ne[0])};
}

// Some queries of one sequence, in each of some KV heads.
struct AttentionTask {
  int row;    // The index of the sequence's first token in the batch.
  int first;  // The index of the task's first query among a KV head's queries, which go token by token.
  int queries;
  int head;
  CachedKv past;
};

// Divides a batch's attention into numbered tasks, one sequence after another.
class AttentionTasks {
 public:
  AttentionTasks(const ggml_tensor* node, std::span<const llama::Visibility::Token> tokens, int threads)
      : keys_(node->src[1]),
        values_(node->src[2]),
        tokens_(tokens),
        kv_heads_(keys_->ne[2]),
        group_(node->src[0]->ne[2] / kv_heads_),
        most_(std::clamp<int>(std::ssize(tokens) * group_ * kv_heads_ / threads, 1, kMaxQueries)) {}

  // Returns the task with this number, or nothing past the last. `number` must not decrease between calls.
  std::optional<AttentionTask> at(int number) {
    while (number >= end_task_) {
      if (end_row_ == std::ssize(tokens_)) return std::nullopt;
      take_sequence();
    }
    const int head = (number - first_task_) / tiles_ * heads_;
    const int tile = (number - first_task_) % tiles_;
    const int first = count_ * tile / tiles_;
    const int end = count_ * (tile + 1) / tiles_;
    const llama::Visibility::Token& oldest = tokens_[row_ + first / group_];
    const Cells cells{oldest.cells + (oldest.begin - oldest.first), oldest.begin,
                      tokens_[row_ + (end - 1) / group_].end};
    return AttentionTask{
        row_, first, end - first, head, {head_rows(keys_, head), head_rows(values_, head), cells, heads_}};
  }

 private:
  void take_sequence() {
    row_ = end_row_;
    while (end_row_ < std::ssize(tokens_) && tokens_[end_row_].cells == tokens_[row_].cells) ++end_row_;
    count_ = (end_row_ - row_) * group_;
    tiles_ = (count_ + most_ - 1) / most_;
    // A decode has few queries and waits for memory, which is fastest when a cell's heads are read together.
    heads_ = std::clamp(most_ / count_, 1, kv_heads_);
    while (kv_heads_ % heads_ != 0) --heads_;
    first_task_ = std::exchange(end_task_, end_task_ + tiles_ * kv_heads_ / heads_);
  }

  const ggml_tensor* keys_;
  const ggml_tensor* values_;
  std::span<const llama::Visibility::Token> tokens_;
  int kv_heads_;
  int group_;
  int most_;  // The most queries in one task.
  // The members below describe the sequence that is being divided into tasks.
  int row_ = 0;
  int end_row_ = 0;
  int count_ = 0;  // Queries for each KV head.
  int tiles_ = 0;
  int heads_ = 0;
  int first_task_ = 0;
  int end_task_ = 0;
};

// The attention operator. Its node's sources are the queries, keys, values and perhaps sinks.
struct Attend {
  const Kernels& kernels;
  const llama::Visibility& visibility;
  float scale;
  float cap;
  std::atomic<int>& tasks_taken;
  std::atomic<int>& threads_done;

  // Tasks' costs differ, so threads take them as they go, each one ahead so that it can be prefetched.
  void operator()(ggml_tensor* node, Share share) const {
    const ggml_tensor* queries = node->src[0];
    const ggml_tensor* keys = node->src[1];
    const float* sinks = floats(node->src[3]);
    const std::span<const llama::Visibility::Token> tokens = visibility.tokens;
    const int group = queries->ne[2] / keys->ne[2];
    Query query[kMaxQueries];
    Attention work{.format = format_of(keys->type).value(),
                   .scale = scale,
                   .cap = cap,
                   .query = query,
                   .scratch = scratch_floats(attention_scratch(keys->ne[0], node->src[2]->ne[0]))};
    AttentionTasks tasks(node, tokens, share.threads);
    for (std::optional<AttentionTask> task = tasks.at(share.thread), next; task; task = next) {
      next = tasks.at(share.threads + tasks_taken.fetch_add(1, std::memory_order_relaxed));
      for (int i = 0; i < task->past.heads * task->queries; ++i) {
        const int place = task->first + i % task->queries;
        const int token = task->row + place / group;
        const int head = (task->head + i / task->queries) * group + place % group;
        query[i] = {row_at(queries, token % queries->ne[1], head, token / queries->ne[1]),
                    row_at(node, head, token, 0), tokens[token].begin, tokens[token].end,
                    sinks != nullptr ? sinks + head : nullptr};
      }
      work.queries = task->queries;
      work.past = task->past;
      work.next = next ? next->past : CachedKv{};
      kernels.attend(work);
    }
    if (++threads_done == share.threads) threads_done = tasks_taken = 0;
  }
};

// Bypasses the node with which llama.cpp rounds a whole F32 cache to F16 for attention, since only GPUs need
// that.
ggml_tensor* unround(GraphEditor& graph, ggml_tensor*& cache) {
  if (cache->op != GGML_OP_CPY || cache->src[1] != cache || !has_float_rows(cache->src[0])) return cache;
  graph.release(cache);
  return cache = cache->src[0];
}

}  // namespace

void replace_attention(GraphEditor& graph, ggml_tensor* node, const llama::Visibilities& visibilities) {
  const auto visibility = visibilities.find(node->src[3]);
  ggml_tensor* keys = unround(graph, node->src[1]);
  ggml_tensor* values = unround(graph, node->src[2]);
  const bool known_type =
      keys->type == GGML_TYPE_F32 || keys->type == GGML_TYPE_F16 || keys->type == GGML_TYPE_Q8_0;
  if (visibility == visibilities.end() || !known_type || values->type != keys->type || keys->ne[3] != 1 ||
      keys->ne[2] != values->ne[2] || parameter(node, kBias) != 0) {
    return;
  }
  graph.become(node, {node->src[0], keys, values, node->src[4]},
               Attend{graph.kernels, visibility->second, parameter(node, kScale), parameter(node, kCap),
                      graph.keep<std::atomic<int>>(), graph.keep<std::atomic<int>>()});
}

}  // namespace millrace::engine::cpu
