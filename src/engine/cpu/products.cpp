#include "engine/cpu/products.h"

#include "base/error.h"
#include "engine/cpu/packing.h"
#include "engine/cpu/rows.h"

namespace millrace::engine::cpu {
namespace {

char packed_mark;  // A packed matrix's `extra` points here.

// After the chosen experts, a Multiplication's node has further sources that keep tensors alive: each
// factor's bias, and the next factor's result.
constexpr int kChosenPlace = Multiplication::kChosenPlace;
constexpr int kFactorPlaces = 2;

bool is_packed(const ggml_tensor* tensor) { return tensor != nullptr && tensor->extra == &packed_mark; }

bool is_residual(const ggml_tensor* other, const ggml_tensor* product) {
  return is_floats(other) && ggml_are_same_shape(other, product);
}

bool is_expert_bias(const ggml_tensor* other, const ggml_tensor* /*product*/) {
  return is_floats(other) && other->op == GGML_OP_NONE;
}

}  // namespace

std::optional<PackedMatrix> layout_of(const ggml_tensor& matrix, const Kernels& kernels) {
  std::optional<PackedMatrix> layout =
      packed_layout(matrix.type, matrix.ne[1], matrix.ne[0], kernels.strip_rows);
  if (layout) layout->data = static_cast<const std::byte*>(matrix.data);
  return layout;
}

void mark_packed(ggml_tensor& matrix) { matrix.extra = &packed_mark; }

bool MatmulRewriter::replace(ggml_tensor* node) {
  if (std::ranges::none_of(node->src, is_packed)) return gate_last(node);
  const ggml_tensor* matrix = node->src[0];
  const bool heads_match = node->op == GGML_OP_MUL_MAT && (ggml_is_matrix(matrix) || node->ne[3] == 1);
  if (is_packed(matrix) && (heads_match || node->op == GGML_OP_MUL_MAT_ID)) {
    multiply(node);
  } else if (is_packed(matrix) && node->op == GGML_OP_GET_ROWS && ggml_is_vector(node->src[1])) {
    look_up(node);
  } else {
    throw Error("the graph uses a packed matrix in {}", ggml_op_desc(node));
  }
  return true;
}

bool MatmulRewriter::unpack_matrix(ggml_tensor* node) {
  const ggml_tensor* packed = node->src[0];
  if (!is_packed(packed)) return false;
  node->src[0] = ggml_dup_tensor(graph_.arena, packed);
  graph_.become(node->src[0], {},
                [matrix = *layout_of(*packed, graph_.kernels)](const ggml_tensor* plain, Share share) {
                  for (std::int64_t row = share.begin(ggml_nrows(plain)), end = share.end(ggml_nrows(plain));
                       row < end; ++row)
                    unpack_row(matrix, row, static_cast<std::byte*>(plain->data) + row * plain->nb[1]);
                });
  return true;
}

ggml_tensor* MatmulRewriter::rounded(ggml_tensor* input, Rounding rounding) {
  ggml_tensor*& result = rounded_[{input, rounding}];
  if (result != nullptr) return result;
  if (!is_floats(input)) input = ggml_cast(graph_.arena, input, GGML_TYPE_F32);
  if (rounding == Rounding::kNone) return result = input;
  const std::int64_t columns = input->ne[0];
  const std::int64_t tokens = ggml_nrows(input);
  const std::int64_t blocks = (columns + kBlock - 1) / kBlock;
  result = ggml_new_tensor_3d(graph_.arena, GGML_TYPE_I8, sizeof(RoundedBlock), tokens, blocks);
  graph_.become(result, {input}, [=, &kernels = graph_.kernels](const ggml_tensor* node, Share share) {
    for (std::int64_t i = share.begin(tokens * blocks), end = share.end(tokens * blocks); i < end; ++i) {
      const std::int64_t token = i / blocks;
      const std::int64_t column = i % blocks * kBlock;
      kernels.round(rounding, floats(node->src[0]) + token * columns + column,
                    static_cast<int>(std::min<std::int64_t>(kBlock, columns - column)),
                    static_cast<RoundedBlock*>(node->data)[i % blocks * tokens + token]);
    }
  });
  return result;
}

void MatmulRewriter::multiply(ggml_tensor* node) {
  const PackedMatrix matrix = *layout_of(*node->src[0], graph_.kernels);
  ggml_tensor* chosen = node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : nullptr;
  Multiplication work{.kernels = graph_.kernels,
                      .shares = shares_,
                      .matrices = static_cast<int>(node->src[0]->ne[2]),
                      .input_tokens = static_cast<int>(ggml_nrows(node->src[1])),
                      .chosen = chosen};
  ggml_tensor* input = rounded(node->src[1], rounding_for(matrix.format));
  const ggml_tensor* reader = graph_.ahead(1);
  ggml_tensor* bias = chosen != nullptr && reader != nullptr && reader->src[2] == chosen
                          ? graph_.absorb(node, GGML_OP_ADD_ID, is_expert_bias)
                          : graph_.absorb(node, GGML_OP_ADD, is_row_for);
  ggml_tensor* residual = graph_.absorb(node, GGML_OP_ADD, is_residual);
  work.factors = {{matrix, bias, node}};
  if (residual == nullptr && join_last(input, work, node, bias)) return;
  Multiplication& kept = graph_.become(node, {input, residual, chosen, bias}, std::move(work));
  if (last_ != nullptr) last_->following = &kept;
  last_ = &kept;
  last_node_ = node;
}

// Matmuls of one input share a node, which spares the threads a wait between them. A later matmul's own node
// then only holds its memory: ggml runs nothing for a reshape, and allocates one that is no view. Float
// inputs are left out, since a node between the two matmuls might change them in place.
bool MatmulRewriter::join_last(const ggml_tensor* input, const Multiplication& work, ggml_tensor* node,
                               ggml_tensor* bias) {
  if (last_ == nullptr || last_node_->src[0] != input || last_node_->src[1] != nullptr || last_->gating ||
      last_->chosen != work.chosen || last_->matrices != work.matrices) {
    return false;
  }
  const std::size_t place = kChosenPlace + kFactorPlaces * last_->factors.size();
  if (place + kFactorPlaces > GGML_MAX_SRC || input->type == GGML_TYPE_F32) return false;
  last_->factors.push_back(work.factors[0]);
  last_node_->src[place] = node;
  last_node_->src[place + 1] = bias;
  node->op = GGML_OP_RESHAPE;
  std::ranges::fill(node->src, nullptr);
  return true;
}

// Fuses a GLU node into the last Multiplication: the gate and up matrices are multiplied panel by panel, and
// only the gated result is written.
bool MatmulRewriter::gate_last(ggml_tensor* node) {
  const std::optional<Gating> gating = gating_of(node);
  if (!gating || node->view_src != nullptr || last_ == nullptr || last_->gating || last_->factors.size() != 2)
    return false;
  auto& factors = last_->factors;
  const bool swapped = factors[0].out == node->src[1];
  for (const int i : {0, 1}) {
    if (factors[swapped ? 1 - i : i].out != node->src[i] || !graph_.is_read_by(node->src[i], 1)) return false;
  }
  for (const auto& factor : factors) graph_.remove(factor.out);
  if (swapped) std::swap(factors[0], factors[1]);
  factors[0].out = node;
  last_->gating = gating;
  GraphEditor::copy_operator(last_node_, node);
  node->src[kChosenPlace + kFactorPlaces] =
      std::exchange(node->src[kChosenPlace + kFactorPlaces + 1], nullptr);
  last_node_ = node;
  return true;
}

void MatmulRewriter::look_up(ggml_tensor* node) {
  ggml_tensor* table = node->src[0];
  ggml_tensor* numbers =
      ggml_is_contiguous(node->src[1]) ? node->src[1] : ggml_cont(graph_.arena, node->src[1]);
  graph_.become(node, {table, numbers},
                [=, matrix = *layout_of(*table, graph_.kernels)](const ggml_tensor* out, Share share) {
                  for (std::int64_t row = share.begin(out->ne[1]); row < share.end(out->ne[1]); ++row) {
                    float* plain =
                        table->type == GGML_TYPE_F32 ? row_at(out, row) : scratch_floats(out->ne[0]);
                    unpack_row(matrix, static_cast<const std::int32_t*>(numbers->data)[row],
                               reinterpret_cast<std::byte*>(plain));
                    if (table->type != GGML_TYPE_F32)
                      ggml_get_type_traits(table->type)->to_float(plain, row_at(out, row), out->ne[0]);
                  }
                });
}

}  // namespace millrace::engine::cpu
