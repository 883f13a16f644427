#include "engine/cpu/tuning.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <unordered_map>

#include "base/error.h"
#include "engine/cpu/operators.h"
#include "engine/cpu/packing.h"

namespace millrace::engine::cpu {
namespace {

char packed_mark;  // A packed matrix's `extra` points here.

// Places in op_params.
constexpr int kRopeDimensions = 1;
constexpr int kRopeMode = 2;
constexpr int kRopeOffset = 15;
constexpr int kAttentionScale = 0;
constexpr int kAttentionBias = 1;
constexpr int kAttentionCap = 2;

bool is_packed(const ggml_tensor* tensor) { return tensor != nullptr && tensor->extra == &packed_mark; }
bool has_float_rows(const ggml_tensor* tensor) {
  return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}
bool is_floats(const ggml_tensor* tensor) {
  return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor);
}
bool is_row_for(const ggml_tensor* row, const ggml_tensor* rows) {
  return is_floats(row) && row->op == GGML_OP_NONE && row->ne[0] == rows->ne[0] && ggml_nrows(row) == 1;
}
float parameter(const ggml_tensor* node, int index) { return std::bit_cast<float>(node->op_params[index]); }

std::optional<PackedMatrix> layout_of(const ggml_tensor& matrix) {
  std::optional<PackedMatrix> layout = packed_layout(matrix.type, matrix.ne[1], matrix.ne[0]);
  if (layout) layout->data = static_cast<const std::byte*>(matrix.data);
  return layout;
}

struct Kept {
  std::deque<Operands> operands;
  TaskShares shares;
};

class Rewriter {
 public:
  Rewriter(const Kernels& kernels, ggml_context* arena, std::vector<ggml_tensor*>& nodes,
           const llama::Visibilities& visibilities)
      : kernels_(kernels), arena_(arena), nodes_(nodes), visibilities_(visibilities) {}

  std::shared_ptr<void> run() {
    readers_.reserve(nodes_.size());
    for (const ggml_tensor* node : nodes_) {
      for (const ggml_tensor* source : node->src) {
        if (source != nullptr && source != node) ++readers_[source];
      }
    }
    for (at_ = 0; at_ < nodes_.size(); ++at_) {
      ggml_tensor* node = nodes_[at_];
      if (node->op == GGML_OP_MUL_MAT && is_packed(node->src[0])) {
        multiply(node);
      } else if (node->op == GGML_OP_GET_ROWS && is_packed(node->src[0]) && ggml_is_vector(node->src[1])) {
        const PackedMatrix table = *layout_of(*node->src[0]);
        become<run_look_up>(node, {node->src[0], contiguous(node->src[1])}).matrix = table;
      } else if (std::ranges::any_of(node->src, is_packed)) {
        throw Error("the graph uses a packed matrix in {}", ggml_op_desc(node));
      } else if (node->view_src == nullptr && node->src[0] != nullptr && has_float_rows(node->src[0])) {
        replace_if_known(node);
      }
    }
    std::erase(nodes_, nullptr);
    return kept_;
  }

 private:
  using Sources = std::array<ggml_tensor*, 4>;

  template <auto kRun>
  ggml_tensor* make(ggml_type type, std::array<std::int64_t, 4> dims, Sources sources) {
    const ggml_custom_op_t run = [](ggml_tensor* node, int thread, int threads, void* operands) {
      kRun(*static_cast<Operands*>(operands), node, {thread, threads});
    };
    return ggml_custom_4d(arena_, type, dims[0], dims[1], dims[2], dims[3], sources.data(), sources.size(),
                          run, GGML_N_TASKS_MAX, &kept_->operands.emplace_back(kernels_));
  }

  // In place, so that whatever reads the node still does.
  template <auto kRun>
  Operands& become(ggml_tensor* node, Sources sources) {
    const ggml_tensor* model = make<kRun>(node->type, std::to_array(node->ne), sources);
    node->op = model->op;
    std::ranges::copy(model->op_params, node->op_params);
    std::ranges::copy(model->src, node->src);
    return kept_->operands.back();
  }

  // If the next node is the only reader of `result`, by `op` with something that `suits`, it takes over and
  // that is returned. Otherwise null.
  ggml_tensor* absorb(ggml_tensor*& result, ggml_op op,
                      bool (*suits)(const ggml_tensor*, const ggml_tensor*)) {
    if (at_ + 1 == nodes_.size() || readers_[result] != 1 || (result->flags & GGML_TENSOR_FLAG_OUTPUT) != 0)
      return nullptr;
    ggml_tensor* next = nodes_[at_ + 1];
    if (next->op != op || next->view_src != nullptr || !is_floats(next) ||
        !ggml_are_same_shape(next, result) || (next->src[0] != result && next->src[1] != result)) {
      return nullptr;
    }
    ggml_tensor* other = next->src[next->src[0] == result ? 1 : 0];
    if (!suits(other, result)) return nullptr;
    nodes_[at_++] = nullptr;
    result = next;
    return other;
  }

  ggml_tensor* contiguous(ggml_tensor* tensor) {
    return ggml_is_contiguous(tensor) ? tensor : ggml_cont(arena_, tensor);
  }

  ggml_tensor* quantize(ggml_tensor* input, Format format) {
    ggml_tensor*& quantized = quantized_[{input, format}];
    if (quantized != nullptr) return quantized;
    const std::int64_t row_bytes = input->ne[0] / kGroup * sizeof(QuantizedGroup);
    quantized = make<run_quantize>(GGML_TYPE_I8, {row_bytes, ggml_nrows(input), 1, 1}, {input});
    kept_->operands.back().matrix.format = format;
    return quantized;
  }

  void multiply(ggml_tensor* node) {
    const PackedMatrix matrix = *layout_of(*node->src[0]);
    ggml_tensor* input = node->src[1];
    if (!is_floats(input)) input = ggml_cast(arena_, input, GGML_TYPE_F32);
    if (is_quantized(matrix.format)) input = quantize(input, matrix.format);
    ggml_tensor* bias = absorb(node, GGML_OP_ADD, is_row_for);
    ggml_tensor* residual =
        absorb(node, GGML_OP_ADD, [](const ggml_tensor* other, const ggml_tensor* product) {
          return is_floats(other) && ggml_are_same_shape(other, product);
        });
    const Factor factor{matrix, bias, node};
    if (residual == nullptr && join_last_products(input, factor, node, bias)) return;
    Operands& operands = become<run_multiply>(node, {input, residual, bias});
    operands.factors = {factor};
    operands.shares = &kept_->shares;
    if (last_products_ != nullptr) last_products_->next_products = &operands;
    last_products_ = &operands;
    last_products_node_ = node;
  }

  // Products of one input share a node, which spares the threads a wait between them. A later product's own
  // node then only holds its memory: ggml runs nothing for a reshape, and allocates one that is no view.
  bool join_last_products(const ggml_tensor* input, const Factor& factor, ggml_tensor* node,
                          ggml_tensor* bias) {
    ggml_tensor* first = last_products_node_;
    if (first == nullptr || first->src[0] != input || first->src[1] != nullptr) return false;
    const std::size_t place = 1 + 2 * last_products_->factors.size();
    if (place + 2 > GGML_MAX_SRC || !is_quantized(factor.matrix.format)) return false;
    last_products_->factors.push_back(factor);
    first->src[place] = node;
    first->src[place + 1] = bias;
    node->op = GGML_OP_RESHAPE;
    std::ranges::fill(node->src, nullptr);
    return true;
  }

  void replace_if_known(ggml_tensor* node) {
    if (node->op == GGML_OP_RMS_NORM || node->op == GGML_OP_NORM) return normalise(node);
    if (node->op == GGML_OP_ROPE) return rotate(node);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) return attend(node);
    if (node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == GGML_UNARY_OP_GELU) {
      become<run_activate>(node, {node->src[0]});
    } else if (node->op == GGML_OP_GLU && ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU &&
               node->src[1] != nullptr) {
      become<run_activate>(node, {node->src[0], node->src[1]});
    }
  }

  void normalise(ggml_tensor* node) {
    const Normalisation norm{.epsilon = parameter(node, 0), .centred = node->op == GGML_OP_NORM};
    ggml_tensor* rows = node->src[0];
    ggml_tensor* weight = absorb(node, GGML_OP_MUL, is_row_for);
    if (weight == nullptr) return;
    ggml_tensor* bias = absorb(node, GGML_OP_ADD, is_row_for);
    become<run_normalise>(node, {rows, weight, bias}).norm = norm;
  }

  // ggml works out the angles again in every layer. Here its own operator turns a unit vector once.
  void rotate(ggml_tensor* node) {
    const int rotated = node->op_params[kRopeDimensions];
    const int mode = node->op_params[kRopeMode];
    if (mode == GGML_ROPE_TYPE_VISION || node->op_params[kRopeOffset] != 0 || rotated == 0) return;
    ggml_tensor*& angles = angles_[{node->src[1], node->src[2], std::to_array(node->op_params)}];
    if (angles == nullptr) {
      ggml_tensor* unit = make<run_zero_angles>(GGML_TYPE_F32, {rotated, 1, node->ne[2], 1}, {});
      angles = ggml_dup_tensor(arena_, unit);
      angles->op = GGML_OP_ROPE;
      std::ranges::copy(node->op_params, angles->op_params);
      std::ranges::copy(node->src, angles->src);
      angles->src[0] = unit;
      if (mode == GGML_ROPE_TYPE_NORMAL) angles->op_params[kRopeMode] = GGML_ROPE_TYPE_NEOX;
    }
    become<run_rotate>(node, {node->src[0], angles}).rotation = {nullptr, rotated,
                                                                 mode != GGML_ROPE_TYPE_NORMAL};
  }

  // llama.cpp rounds a whole F32 cache to F16 for its attention, which only GPUs need.
  ggml_tensor* unround(ggml_tensor*& cache) {
    if (cache->op != GGML_OP_CPY || cache->src[1] != cache || !has_float_rows(cache->src[0])) return cache;
    if (--readers_[cache] == 0) std::ranges::replace(nodes_, cache, nullptr);
    return cache = cache->src[0];
  }

  void attend(ggml_tensor* node) {
    const auto visibility = visibilities_.find(node->src[3]);
    ggml_tensor* keys = unround(node->src[1]);
    ggml_tensor* values = unround(node->src[2]);
    const bool known_type =
        keys->type == GGML_TYPE_F32 || keys->type == GGML_TYPE_F16 || keys->type == GGML_TYPE_Q8_0;
    if (visibility == visibilities_.end() || !known_type || values->type != keys->type || keys->ne[3] != 1 ||
        keys->ne[2] != values->ne[2] || parameter(node, kAttentionBias) != 0) {
      return;
    }
    const float scale = parameter(node, kAttentionScale);
    const float cap = parameter(node, kAttentionCap);
    Operands& operands = become<run_attend>(node, {node->src[0], keys, values, node->src[4]});
    operands.visibility = &visibility->second;
    operands.scale = scale;
    operands.cap = cap;
  }

  const Kernels& kernels_;
  ggml_context* arena_;
  std::vector<ggml_tensor*>& nodes_;  // Null where one has been absorbed.
  const llama::Visibilities& visibilities_;
  std::size_t at_ = 0;
  std::shared_ptr<Kept> kept_ = std::make_shared<Kept>();
  std::unordered_map<const ggml_tensor*, int> readers_;
  std::map<std::pair<const ggml_tensor*, Format>, ggml_tensor*> quantized_;
  Operands* last_products_ = nullptr;
  ggml_tensor* last_products_node_ = nullptr;
  // By positions, frequency factors and settings.
  std::map<std::tuple<ggml_tensor*, ggml_tensor*, std::array<std::int32_t, GGML_MAX_OP_PARAMS / 4>>,
           ggml_tensor*>
      angles_;
};

}  // namespace

std::size_t KernelTuning::packed_bytes(const ggml_tensor& matrix) const {
  const std::optional<PackedMatrix> layout = layout_of(matrix);
  return kernels_.multiply != nullptr && layout && ggml_is_matrix(&matrix)
             ? panels_of(*layout) * layout->panel_bytes
             : 0;
}

void KernelTuning::pack(ggml_tensor& matrix, std::int64_t first_row, std::span<const char> rows) const {
  const PackedMatrix layout = *layout_of(matrix);
  matrix.extra = &packed_mark;
  for (std::size_t offset = 0; offset < rows.size(); offset += matrix.nb[1])
    pack_row(layout, static_cast<std::byte*>(matrix.data), first_row++,
             reinterpret_cast<const std::byte*>(&rows[offset]));
}

std::shared_ptr<void> KernelTuning::rewrite(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                            const llama::Visibilities& visibilities) const {
  return Rewriter(kernels_, arena, nodes, visibilities).run();
}

}  // namespace millrace::engine::cpu
