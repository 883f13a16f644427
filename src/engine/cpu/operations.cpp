#include "engine/cpu/operations.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "engine/cpu/packing.h"
#include "engine/cpu/rotation.h"

namespace millrace::engine::cpu {
namespace {

static_assert(kBlockTokens == kKvBlockTokens);

// One thread's part of an operator's work.
struct Share {
  int thread;
  int threads;

  [[nodiscard]] int begin(std::int64_t count) const { return count * thread / threads; }
  [[nodiscard]] int end(std::int64_t count) const { return count * (thread + 1) / threads; }
};

// A node of `rows` rows that calls kRun(state, node, share) on every thread. Arguments may be null.
template <auto kRun, typename State>
ggml_tensor* custom(ggml_context* context, State& state, ggml_type type, std::int64_t columns,
                    std::initializer_list<ggml_tensor*> arguments) {
  const ggml_custom_op_t run = [](ggml_tensor* node, int thread, int threads, void* user) {
    std::invoke(kRun, *static_cast<State*>(user), node, Share{thread, threads});
  };
  return ggml_custom_4d(context, type, columns, (*arguments.begin())->ne[1], 1, 1,
                        const_cast<ggml_tensor**>(arguments.begin()), arguments.size(), run, GGML_N_TASKS_MAX,
                        const_cast<std::remove_const_t<State>*>(&state));
}

float* floats(const ggml_tensor* tensor, std::size_t row = 0) {
  return tensor == nullptr ? nullptr
                           : reinterpret_cast<float*>(static_cast<char*>(tensor->data) + row * tensor->nb[1]);
}

void run_quantize(const Matrix& matrix, ggml_tensor* node, Share share) {
  const std::int64_t groups = ggml_nelements(node->src[0]) / kGroup;
  const int first = share.begin(groups);
  matrix.kernels->quantize(floats(node->src[0]) + first * kGroup,
                           static_cast<QuantizedGroup*>(node->data) + first, share.end(groups) - first);
}

void run_multiply(const Matrix& matrix, ggml_tensor* node, Share share) {
  const Product product{matrix.packed,       node->src[0]->data,   static_cast<int>(node->ne[1]),
                        floats(matrix.bias), floats(node->src[1]), floats(node)};
  const int panels = panels_of(matrix.packed);
  matrix.kernels->multiply(product, share.begin(panels), share.end(panels));
}

// KV lies block by block, then layer by layer, then head by head, so that a block is one run of memory.
class CpuOperations final : public Operations {
 public:
  CpuOperations(const model::Shape& shape, const Weights& weights, KvSize kv, const Kernels& kernels)
      : shape_(shape),
        weights_(weights),
        kernels_(kernels),
        rotation_(shape),
        layout_(page_layout(shape, kv.type)),
        block_bytes_(2 * layout_.half_bytes * shape.kv_heads * kv.layers),
        pages_(block_bytes_ * kv.blocks) {
    if (shape.head_size > kMaxHeadSize) {
      throw InputError("the model's heads have size {}; the engine takes up to {}", shape.head_size,
                       kMaxHeadSize);
    }
    for (int index = 0; index < kv.layers; ++index) layers_.push_back({*this, index});
  }

  void prepare(const Pass& pass, Graph::Signature& /*signature*/) override {
    pass_ = &pass;
    angles_.clear();
    slots_.clear();
    for (const Slice& slice : pass) {
      for (int position = slice.position; position < slice.position + slice.tokens; ++position) {
        rotation_.append(position, angles_);
        slots_.push_back({slice.blocks[position / kBlockTokens], position % kBlockTokens});
      }
    }
  }
  void begin_graph(ggml_context* /*context*/) override {}
  void upload() override {}

  ggml_tensor* normalise(ggml_context* context, ggml_tensor* x, const NormWeights& norm) override {
    return custom<&CpuOperations::run_normalise>(context, *this, GGML_TYPE_F32, x->ne[0],
                                                 {x, norm.weight, norm.bias});
  }

  ggml_tensor* activate(ggml_context* context, ggml_tensor* gate, ggml_tensor* up) override {
    return custom<&CpuOperations::run_activate>(context, *this, GGML_TYPE_F32, up->ne[0], {up, gate});
  }

  ggml_tensor* attend(ggml_context* context, int layer, ggml_tensor* query, ggml_tensor* key,
                      ggml_tensor* value) override {
    query = custom<run_store>(context, layers_[layer], GGML_TYPE_F32, query->ne[0], {query, key, value});
    return custom<run_attend>(context, layers_[layer], GGML_TYPE_F32, query->ne[0], {query});
  }

  void copy_block(int from, int to) override { std::memmove(page(to, 0, 0), page(from, 0, 0), block_bytes_); }

 private:
  struct Layer {
    CpuOperations& operations;
    int index;
  };
  struct Slot {
    int block;
    int index;
  };

  static void run_store(const Layer& layer, ggml_tensor* node, Share share) {
    layer.operations.store(layer.index, node, share);
  }
  static void run_attend(const Layer& layer, ggml_tensor* node, Share share) {
    layer.operations.attend_all(layer.index, node, share);
  }

  [[nodiscard]] std::byte* page(int block, int layer, int head) const {
    return pages_.data() + block * block_bytes_ + (layer * shape_.kv_heads + head) * 2 * layout_.half_bytes;
  }

  [[nodiscard]] Pages pages_of(const Slice& slice, int layer, int head) const {
    return {page(0, layer, head), slice.blocks.data(), slice.position + slice.tokens};
  }

  void run_normalise(ggml_tensor* node, Share share) const {
    const Normalisation norm{floats(node->src[1]), floats(node->src[2]), shape_.norm_epsilon,
                             shape_.family->traits.norm == model::Norm::kLayer};
    for (int row = share.begin(node->ne[1]); row < share.end(node->ne[1]); ++row) {
      kernels_.normalise(norm, floats(node->src[0], row), floats(node, row), node->ne[0]);
    }
  }

  void run_activate(ggml_tensor* node, Share share) const {
    const ggml_tensor* up = node->src[0];
    const ggml_tensor* gate = node->src[1];
    for (int row = share.begin(node->ne[1]); row < share.end(node->ne[1]); ++row) {
      if (gate != nullptr) {
        kernels_.swiglu(floats(gate, row), floats(up, row), floats(node, row), node->ne[0]);
      } else {
        kernels_.gelu(floats(up, row), floats(node, row), node->ne[0]);
      }
    }
  }

  // Writes keys and values to their pages, and the finished queries to the node.
  void store(int layer, ggml_tensor* node, Share share) {
    if (share.thread == 0) next_task_.store(share.threads, std::memory_order_relaxed);
    const int size = shape_.head_size;
    const int group = shape_.heads / shape_.kv_heads;
    const int rows = node->ne[1];
    const auto transform = [&](const NormWeights& norm, float scale) {
      return HeadTransform{{floats(norm.weight), nullptr, shape_.norm_epsilon, false},
                           nullptr,
                           rotation_.dimensions(),
                           shape_.family->traits.positions == model::Positions::kRopeHalves,
                           scale};
    };
    HeadTransform of_query =
        transform(weights_.layers[layer].query_norm, 1 / std::sqrt(static_cast<float>(size)));
    HeadTransform of_key = transform(weights_.layers[layer].key_norm, 1);
    const int end = share.end(rows * shape_.kv_heads);
    for (int task = share.begin(rows * shape_.kv_heads); task < end; ++task) {
      const int row = task / shape_.kv_heads;
      const int head = task % shape_.kv_heads;
      of_query.rotation = of_key.rotation = angles_.data() + row * rotation_.dimensions();
      for (int at = head * group * size; at < (head + 1) * group * size; at += size) {
        kernels_.transform_head(of_query, floats(node->src[0], row) + at, floats(node, row) + at, size);
      }
      float key[kMaxHeadSize];
      kernels_.transform_head(of_key, floats(node->src[1], row) + head * size, key, size);
      kernels_.store(layout_, page(slots_[row].block, layer, head), slots_[row].index, key,
                     floats(node->src[2], row) + head * size);
    }
  }

  // A task is a few queries of one slice and KV head. Their costs differ, so threads take them as they go.
  void attend_all(int layer, ggml_tensor* node, Share share) {
    const int rows = node->ne[1];
    const int group = shape_.heads / shape_.kv_heads;
    const int most = std::clamp(rows * shape_.heads / share.threads, 1, kMaxQueries);
    int task = 0;
    int mine = share.thread;
    for (const Slice& slice : *pass_) {
      if (slice.row >= rows) break;
      const int queries = slice.tokens * group;
      const int tiles = (queries + most - 1) / most;
      for (const int first_task = std::exchange(task, task + tiles * shape_.kv_heads); mine < task;) {
        const int head = (mine - first_task) / tiles;
        const int tile = (mine - first_task) % tiles;
        const bool last_head = head + 1 == shape_.kv_heads;
        const Slice& next = last_head && &slice != &pass_->back() ? (&slice)[1] : slice;
        Attention work{layout_, block_bytes_, pages_of(slice, layer, head),
                       tile + 1 < tiles ? pages_of(slice, layer, head)
                                        : pages_of(next, layer, last_head ? 0 : head + 1)};
        for (int query = queries * tile / tiles; query < queries * (tile + 1) / tiles; ++query) {
          const int row = slice.row + query / group;
          const int at = (head * group + query % group) * shape_.head_size;
          work.query[work.queries] = floats(node->src[0], row) + at;
          work.out[work.queries] = floats(node, row) + at;
          work.length[work.queries++] = slice.position + query / group + 1;
        }
        kernels_.attend(work);
        mine = share.threads == 1 ? mine + 1 : next_task_.fetch_add(1, std::memory_order_relaxed);
      }
    }
  }

  const model::Shape& shape_;
  const Weights& weights_;
  const Kernels& kernels_;
  Rotation rotation_;
  PageLayout layout_;
  std::size_t block_bytes_;
  HostMemory pages_;
  std::vector<Layer> layers_;

  const Pass* pass_ = nullptr;
  std::vector<float> angles_;
  std::vector<Slot> slots_;  // Where each row's key and value go.
  std::atomic<int> next_task_ = 0;
};

}  // namespace

PageLayout page_layout(const model::Shape& shape, KvType type) {
  const int multiple = type == KvType::kQ8 ? kGroup : 16;
  const int padded = (shape.head_size + multiple - 1) / multiple * multiple;
  const std::size_t values = padded * kBlockTokens;
  if (type == KvType::kF32) return {Format::kF32, shape.head_size, padded, values * 4};
  if (type == KvType::kF16) return {Format::kF16, shape.head_size, padded, values * 2};
  return {Format::kQ8, shape.head_size, padded, values + values / kGroup * 2};
}

std::unique_ptr<Operations> make_operations(const model::Shape& shape, const Weights& weights, KvSize kv,
                                            const Kernels& kernels) {
  return std::make_unique<CpuOperations>(shape, weights, kv, kernels);
}

ggml_tensor* multiply_packed(ggml_context* context, const Matrix& matrix, ggml_tensor* x,
                             ggml_tensor* residual) {
  if (is_quantized(matrix.packed.format)) {
    x = custom<run_quantize>(context, matrix, GGML_TYPE_I8, x->ne[0] / kGroup * sizeof(QuantizedGroup), {x});
  }
  return custom<run_multiply>(context, matrix, GGML_TYPE_F32, matrix.packed.rows, {x, residual});
}

}  // namespace millrace::engine::cpu
