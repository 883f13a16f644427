#include "engine/cpu/operators.h"

#include <algorithm>
#include <cstring>
#include <memory>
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

CacheRows head_rows(const ggml_tensor* cache, int head) {
  return {static_cast<const std::byte*>(cache->data) + head * cache->nb[2], cache->nb[1],
          static_cast<int>(cache->ne[0])};
}

Cells cells_of(const llama::Visibility::Token& first, const llama::Visibility::Token& last) {
  return {first.cells + (first.begin - first.first), first.begin, last.end};
}

}  // namespace

void run_quantize(Operands& operands, ggml_tensor* node, Share share) {
  const std::int64_t groups = ggml_nelements(node->src[0]) / kGroup;
  const std::int64_t first = share.begin(groups);
  operands.kernels.quantize(floats(node->src[0]) + first * kGroup,
                            static_cast<QuantizedGroup*>(node->data) + first, share.end(groups) - first);
}

void run_multiply(Operands& operands, ggml_tensor* node, Share share) {
  const Product product{operands.matrix,      node->src[0]->data,   static_cast<int>(ggml_nrows(node)),
                        floats(node->src[1]), floats(node->src[2]), floats(node)};
  const int panels = panels_of(operands.matrix);
  operands.kernels.multiply(product, share.begin(panels), share.end(panels));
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

// A task is some queries of one sequence and KV head. Their costs differ, so threads take them as they go.
void run_attend(Operands& operands, ggml_tensor* node, Share share) {
  const ggml_tensor* queries = node->src[0];
  const ggml_tensor* keys = node->src[1];
  const ggml_tensor* values = node->src[2];
  const float* sinks = floats(node->src[3]);
  const std::span<const llama::Visibility::Token> tokens = operands.visibility->tokens;
  const int rows = static_cast<int>(tokens.size());
  const int heads = queries->ne[2];
  const int kv_heads = keys->ne[2];
  const int group = heads / kv_heads;
  const int most = std::clamp(rows * heads / share.threads, 1, kMaxQueries);
  Query query[kMaxQueries];
  Attention work{.format = format_of(keys->type).value(),
                 .scale = operands.scale,
                 .cap = operands.cap,
                 .query = query,
                 .scratch = aligned_scratch(attention_scratch(keys->ne[0], values->ne[0]))};
  int task = 0;
  int mine = share.thread;
  for (int row = 0, end_row = 0; row < rows; row = end_row) {
    while (end_row < rows && tokens[end_row].cells == tokens[row].cells) ++end_row;
    const int count = (end_row - row) * group;
    const int tiles = (count + most - 1) / most;
    for (const int first_task = std::exchange(task, task + tiles * kv_heads); mine < task;) {
      const int head = (mine - first_task) / tiles;
      const int tile = (mine - first_task) % tiles;
      const int first = count * tile / tiles;
      work.queries = count * (tile + 1) / tiles - first;
      for (int i = 0; i < work.queries; ++i) {
        const int token = row + (first + i) / group;
        const int own = head * group + (first + i) % group;
        query[i] = {row_at(queries, token % queries->ne[1], own, token / queries->ne[1]),
                    row_at(node, own, token, 0), tokens[token].begin, tokens[token].end,
                    sinks != nullptr ? sinks + own : nullptr};
      }
      work.keys = head_rows(keys, head);
      work.values = head_rows(values, head);
      work.cells = cells_of(tokens[row + first / group], tokens[row + (first + work.queries - 1) / group]);
      const int next_head = tile + 1 < tiles ? head : head + 1;
      const auto& next = tokens[next_head == kv_heads ? end_row % rows : row];
      work.next_keys = head_rows(keys, next_head % kv_heads).first;
      work.next_cells = cells_of(next, next);
      operands.kernels.attend(work);
      mine = share.threads + operands.tasks_taken.fetch_add(1, std::memory_order_relaxed);
    }
  }
  if (++operands.threads_done == share.threads) operands.threads_done = operands.tasks_taken = 0;
}

}  // namespace millrace::engine::cpu
