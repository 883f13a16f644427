#include "engine/cpu/operators.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/cpu/packing.h"

namespace millrace::engine::cpu {
namespace {

float* floats(const ggml_tensor* tensor) {
  return tensor == nullptr ? nullptr : static_cast<float*>(tensor->data);
}

float* row_at(const ggml_tensor* tensor, std::int64_t second, std::int64_t third, std::int64_t fourth) {
  return reinterpret_cast<float*>(static_cast<char*>(tensor->data) + second * tensor->nb[1] +
                                  third * tensor->nb[2] + fourth * tensor->nb[3]);
}

// Calls work(a function from a tensor to its row, the row's third index) for this thread's rows of `node`.
template <typename Work>
void for_each_row(const ggml_tensor* node, Share share, const Work& work) {
  const std::int64_t rows = ggml_nrows(node);
  const std::int64_t first = share.begin(rows);
  std::int64_t second = first % node->ne[1];
  std::int64_t third = first / node->ne[1] % node->ne[2];
  std::int64_t fourth = first / node->ne[1] / node->ne[2];
  for (std::int64_t left = share.end(rows) - first; left > 0; --left) {
    work([&](const ggml_tensor* tensor) { return row_at(tensor, second, third, fourth); }, third);
    if (++second < node->ne[1]) continue;
    second = 0;
    third = (third + 1) % node->ne[2];
    fourth += third == 0 ? 1 : 0;
  }
}

float* aligned_scratch(std::size_t count) {
  constexpr std::size_t kLine = 64;
  thread_local std::vector<float> scratch;
  scratch.resize(std::max(scratch.size(), count + kLine));
  void* start = scratch.data();
  std::size_t bytes = scratch.size() * sizeof(float);
  return static_cast<float*>(std::align(kLine, count * sizeof(float), start, bytes));
}

struct Panel {
  const Factor& factor;
  int number;

  [[nodiscard]] const std::byte* data() const {
    return factor.matrix.data + number * factor.matrix.panel_bytes;
  }
};

int panels_in(const Operands& operands) {
  int panels = 0;
  for (const Factor& factor : operands.factors) panels += panels_of(factor.matrix);
  return panels;
}

Panel panel_at(const Operands& operands, std::int64_t number) {
  const Factor* factor = operands.factors.data();
  for (; number >= panels_of(factor->matrix); ++factor) number -= panels_of(factor->matrix);
  return {*factor, static_cast<int>(number)};
}

CacheRows head_rows(const ggml_tensor* cache, int head) {
  return {static_cast<const std::byte*>(cache->data) + head * cache->nb[2], cache->nb[1], cache->nb[2],
          static_cast<int>(cache->ne[0])};
}

// Some queries of one sequence, in each of some KV heads.
struct AttentionTask {
  int row;    // The sequence's first token in the batch.
  int first;  // Among a KV head's queries, which go token by token.
  int queries;
  int head;
  Past past;
};

class AttentionTasks {
 public:
  AttentionTasks(const ggml_tensor* node, std::span<const llama::Visibility::Token> tokens, int threads)
      : keys_(node->src[1]),
        values_(node->src[2]),
        tokens_(tokens),
        kv_heads_(keys_->ne[2]),
        group_(node->src[0]->ne[2] / kv_heads_),
        most_(std::clamp<int>(std::ssize(tokens) * group_ * kv_heads_ / threads, 1, kMaxQueries)) {}

  // `number` never falls from one call to the next.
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
  // Of a cell's keys in one task, so that two windows of keys and values stay in a core's own cache.
  static constexpr std::size_t kMostCellBytes = 2048;

  void take_sequence() {
    row_ = end_row_;
    while (end_row_ < std::ssize(tokens_) && tokens_[end_row_].cells == tokens_[row_].cells) ++end_row_;
    count_ = (end_row_ - row_) * group_;
    tiles_ = (count_ + most_ - 1) / most_;
    // A decode has few queries and waits for memory, which is fastest when a cell's heads are read together.
    heads_ =
        std::clamp<int>(std::min<int>(most_ / (2 * count_), kMostCellBytes / keys_->nb[2]), 1, kv_heads_);
    while (kv_heads_ % heads_ != 0) --heads_;
    first_task_ = std::exchange(end_task_, end_task_ + tiles_ * kv_heads_ / heads_);
  }

  const ggml_tensor* keys_;
  const ggml_tensor* values_;
  std::span<const llama::Visibility::Token> tokens_;
  int kv_heads_;
  int group_;
  int most_;  // Queries in a task.
  // The current sequence.
  int row_ = 0;
  int end_row_ = 0;
  int count_ = 0;  // Queries for each KV head.
  int tiles_ = 0;
  int heads_ = 0;
  int first_task_ = 0;
  int end_task_ = 0;
};

}  // namespace

void run_quantize(Operands& operands, ggml_tensor* node, Share share) {
  const std::int64_t groups = ggml_nelements(node->src[0]) / kGroup;
  const std::int64_t first = share.begin(groups);
  operands.kernels.quantize(operands.matrix.format, floats(node->src[0]) + first * kGroup,
                            static_cast<QuantizedGroup*>(node->data) + first, share.end(groups) - first);
}

// A task is one panel against one sweep of tokens, few enough to stay in the second-level cache.
void run_multiply(Operands& operands, ggml_tensor* node, Share share) {
  constexpr std::size_t kSweepBytes = 384 * 1024;
  const ggml_tensor* input = node->src[0];
  const auto tokens = static_cast<int>(ggml_nrows(node));
  const std::size_t token_bytes = ggml_row_size(input->type, input->ne[0]);
  const int sweeps = 1 + tokens / static_cast<int>(32 + kSweepBytes / token_bytes);
  const int panels = panels_in(operands);
  const Operands* later = operands.next_products;
  const std::byte* afterwards = later ? panel_at(*later, share.begin(panels_in(*later))).data() : nullptr;
  operands.shares->run(sweeps * panels, share, [&](int task, int next) {
    const Panel panel = panel_at(operands, task % panels);
    const std::int64_t first = tokens * (task / panels) / sweeps;
    const std::int64_t skipped = first * panel.factor.matrix.rows;
    operands.kernels.multiply({.matrix = panel.factor.matrix,
                               .input = static_cast<const std::byte*>(input->data) + first * token_bytes,
                               .tokens = static_cast<int>(tokens * (task / panels + 1) / sweeps - first),
                               .bias = floats(panel.factor.bias),
                               .residual = node->src[1] != nullptr ? floats(node->src[1]) + skipped : nullptr,
                               .out = floats(panel.factor.out) + skipped,
                               .next = next < 0 ? afterwards : panel_at(operands, next % panels).data()},
                              panel.number);
  });
}

void run_look_up(Operands& operands, ggml_tensor* node, Share share) {
  const ggml_type type = node->src[0]->type;
  const auto* numbers = static_cast<const std::int32_t*>(node->src[1]->data);
  auto* plain = reinterpret_cast<std::byte*>(aligned_scratch(node->ne[0]));
  for (std::int64_t row = share.begin(node->ne[1]); row < share.end(node->ne[1]); ++row) {
    float* out = row_at(node, row, 0, 0);
    unpack_row(operands.matrix, numbers[row],
               type == GGML_TYPE_F32 ? reinterpret_cast<std::byte*>(out) : plain);
    if (type != GGML_TYPE_F32) ggml_get_type_traits(type)->to_float(plain, out, node->ne[0]);
  }
}

void run_normalise(Operands& operands, ggml_tensor* node, Share share) {
  Normalisation norm = operands.norm;
  norm.weight = floats(node->src[1]);
  norm.bias = floats(node->src[2]);
  for_each_row(node, share, [&](const auto& row, auto) {
    operands.kernels.normalise(norm, row(node->src[0]), row(node), node->ne[0]);
  });
}

void run_activate(Operands& operands, ggml_tensor* node, Share share) {
  for_each_row(node, share, [&](const auto& row, auto) {
    if (node->src[1] == nullptr) return operands.kernels.gelu(row(node->src[0]), row(node), node->ne[0]);
    operands.kernels.swiglu(row(node->src[0]), row(node->src[1]), row(node), node->ne[0]);
  });
}

void run_zero_angles(Operands& /*operands*/, ggml_tensor* node, Share share) {
  const std::int64_t pairs = node->ne[0] / 2;
  for_each_row(node, share,
               [&](const auto& row, auto) { std::fill_n(std::fill_n(row(node), pairs, 1.0F), pairs, 0.0F); });
}

void run_rotate(Operands& operands, ggml_tensor* node, Share share) {
  Rotation rotation = operands.rotation;
  for_each_row(node, share, [&](const auto& row, std::int64_t token) {
    rotation.angles = row_at(node->src[1], 0, token, 0);
    operands.kernels.rotate(rotation, row(node->src[0]), row(node), node->ne[0]);
  });
}

// Tasks' costs differ, so threads take them as they go, each one ahead so that it can be prefetched.
void run_attend(Operands& operands, ggml_tensor* node, Share share) {
  const ggml_tensor* queries = node->src[0];
  const ggml_tensor* keys = node->src[1];
  const float* sinks = floats(node->src[3]);
  const std::span<const llama::Visibility::Token> tokens = operands.visibility->tokens;
  const int group = queries->ne[2] / keys->ne[2];
  Query query[kMaxQueries];
  Attention work{.format = format_of(keys->type).value(),
                 .scale = operands.scale,
                 .cap = operands.cap,
                 .query = query,
                 .scratch = aligned_scratch(attention_scratch(keys->ne[0], node->src[2]->ne[0]))};
  AttentionTasks tasks(node, tokens, share.threads);
  for (std::optional<AttentionTask> task = tasks.at(share.thread), next; task; task = next) {
    next = tasks.at(share.threads + operands.tasks_taken.fetch_add(1, std::memory_order_relaxed));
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
    work.next = next ? next->past : Past{};
    operands.kernels.attend(work);
  }
  if (++operands.threads_done == share.threads) operands.threads_done = operands.tasks_taken = 0;
}

}  // namespace millrace::engine::cpu
