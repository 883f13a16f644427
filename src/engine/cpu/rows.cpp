#include "engine/cpu/rows.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace millrace::engine::cpu {
namespace {

// Places in op_params.
constexpr int kRopeDimensions = 1;
constexpr int kRopeMode = 2;
constexpr int kRopeOffset = 15;
constexpr int kGluSlope = 2;
constexpr int kGluLimit = 3;

// An operator that calls work(node, a function from a tensor to its row, the row's third index) for each row.
template <typename Work>
auto for_each_row(Work work) {
  return [work](const ggml_tensor* node, Share share) {
    const std::int64_t rows = ggml_nrows(node);
    if (rows == 0) return;
    const std::int64_t first = share.begin(rows);
    std::int64_t second = first % node->ne[1];
    std::int64_t third = first / node->ne[1] % node->ne[2];
    std::int64_t fourth = first / node->ne[1] / node->ne[2];
    for (std::int64_t left = share.end(rows) - first; left > 0; --left) {
      work(node, [&](const ggml_tensor* tensor) { return row_at(tensor, second, third, fourth); }, third);
      if (++second < node->ne[1]) continue;
      second = 0;
      third = (third + 1) % node->ne[2];
      fourth += third == 0 ? 1 : 0;
    }
  };
}

}  // namespace

std::optional<Gating> gating_of(const ggml_tensor* node) {
  if (node->op != GGML_OP_GLU || node->src[1] == nullptr) return std::nullopt;
  const ggml_glu_op op = ggml_get_glu_op(node);
  if (op == GGML_GLU_OP_SWIGLU) return Gating{Gating::Kind::kSilu};
  if (op == GGML_GLU_OP_GEGLU) return Gating{Gating::Kind::kGelu};
  if (op != GGML_GLU_OP_SWIGLU_OAI) return std::nullopt;
  return Gating{Gating::Kind::kClamped, parameter(node, kGluSlope), parameter(node, kGluLimit)};
}

void RowRewriter::replace_if_known(ggml_tensor* node) {
  const Kernels& kernels = graph_.kernels;
  if (node->op == GGML_OP_RMS_NORM || node->op == GGML_OP_NORM) return normalise(node);
  if (node->op == GGML_OP_ROPE) return rotate(node);
  if (node->op == GGML_OP_ARGSORT) return choose_experts(node);
  if (node->op == GGML_OP_MUL) return weigh_experts(node);
  if (node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == GGML_UNARY_OP_GELU) {
    graph_.become(node, {node->src[0]},
                  for_each_row([&kernels](const ggml_tensor* out, const auto& row, auto) {
                    kernels.gelu(row(out->src[0]), row(out), out->ne[0]);
                  }));
  } else if (const std::optional<Gating> gating = gating_of(node)) {
    graph_.become(node, {node->src[0], node->src[1]},
                  for_each_row([&kernels, gating = *gating](const ggml_tensor* out, const auto& row, auto) {
                    kernels.gate(gating, row(out->src[0]), row(out->src[1]), row(out), out->ne[0]);
                  }));
  }
}

void RowRewriter::normalise(ggml_tensor* node) {
  const float epsilon = parameter(node, 0);
  const bool centred = node->op == GGML_OP_NORM;
  ggml_tensor* rows = node->src[0];
  ggml_tensor* weight = graph_.absorb(node, GGML_OP_MUL, is_row_for);
  if (weight == nullptr) return;
  ggml_tensor* bias = graph_.absorb(node, GGML_OP_ADD, is_row_for);
  graph_.become(node, {rows, weight, bias},
                for_each_row([=, &kernels = graph_.kernels](const ggml_tensor* out, const auto& row, auto) {
                  kernels.normalise({floats(weight), floats(bias), epsilon, centred}, row(rows), row(out),
                                    out->ne[0]);
                }));
}

// Replaces a RoPE node. ggml would work out the angles again in every layer, so here ggml's operator rotates
// a unit vector once, and the layers share the resulting cosines and sines.
void RowRewriter::rotate(ggml_tensor* node) {
  const int rotated = node->op_params[kRopeDimensions];
  const int mode = node->op_params[kRopeMode];
  if (mode == GGML_ROPE_TYPE_VISION || node->op_params[kRopeOffset] != 0 || rotated == 0) return;
  ggml_tensor*& angles = angles_[{node->src[1], node->src[2], std::to_array(node->op_params)}];
  if (angles == nullptr) {
    ggml_tensor* unit = ggml_new_tensor_3d(graph_.arena, GGML_TYPE_F32, rotated, 1, node->ne[2]);
    graph_.become(unit, {},
                  for_each_row([pairs = rotated / 2](const ggml_tensor* out, const auto& row, auto) {
                    std::fill_n(std::fill_n(row(out), pairs, 1.0F), pairs, 0.0F);
                  }));
    angles = ggml_dup_tensor(graph_.arena, unit);
    GraphEditor::copy_operator(node, angles);
    angles->src[0] = unit;
    if (mode == GGML_ROPE_TYPE_NORMAL) angles->op_params[kRopeMode] = GGML_ROPE_TYPE_NEOX;
  }
  graph_.become(node, {node->src[0], angles},
                for_each_row([=, &kernels = graph_.kernels](const ggml_tensor* out, const auto& row,
                                                            std::int64_t token) {
                  kernels.rotate({row_at(out->src[1], 0, token), rotated, mode != GGML_ROPE_TYPE_NORMAL},
                                 row(out->src[0]), row(out), out->ne[0]);
                }));
}

// llama.cpp sorts all the experts by their scores, and views the first few. This sorts only those few.
void RowRewriter::choose_experts(ggml_tensor* node) {
  const ggml_tensor* view = graph_.ahead(1);
  if (node->op_params[0] != GGML_SORT_ORDER_DESC || view == nullptr || view->op != GGML_OP_VIEW ||
      view->src[0] != node || view->view_offs != 0 || view->nb[1] != node->nb[1] ||
      !graph_.is_read_by(node, 1)) {
    return;
  }
  graph_.become(node, {node->src[0]},
                for_each_row([chosen = std::min(view->ne[0], node->ne[0])](const ggml_tensor* out,
                                                                           const auto& row, auto) {
                  const std::span order(reinterpret_cast<std::int32_t*>(row(out)), out->ne[0]);
                  std::iota(order.begin(), order.end(), 0);
                  std::ranges::partial_sort(
                      order, order.begin() + chosen, {},
                      [scores = row(out->src[0])](int expert) { return std::pair(-scores[expert], expert); });
                }));
}

// llama.cpp multiplies the experts' rows by their weights, views each expert's, and adds those one by one.
// This replaces all of those nodes with one weighted sum.
void RowRewriter::weigh_experts(ggml_tensor* node) {
  ggml_tensor* rows = node->src[0];
  ggml_tensor* weights = node->src[1];
  const std::int64_t terms = node->ne[1];
  if (terms < 2 || node->ne[3] != 1 || !is_floats(rows) || !is_floats(weights) || weights->ne[0] != 1 ||
      weights->ne[1] != terms || weights->ne[2] != node->ne[2] || !graph_.is_read_by(node, terms)) {
    return;
  }
  ggml_tensor* sum = graph_.ahead(1);
  for (std::int64_t term = 0; term < terms; ++term) {
    const ggml_tensor* view = graph_.ahead(1 + term);
    if (view == nullptr || view->op != GGML_OP_VIEW || view->src[0] != node ||
        view->view_offs != term * node->nb[1] || view->ne[0] != node->ne[0] || view->ne[1] != node->ne[2] ||
        view->nb[1] != node->nb[2] || !graph_.is_read_by(view, 1)) {
      return;
    }
    if (term == 0) continue;
    ggml_tensor* added = graph_.ahead(terms + term);
    if (added == nullptr || added->op != GGML_OP_ADD || added->view_src != nullptr || added->src[0] != sum ||
        added->src[1] != view || !graph_.is_read_by(sum, 1))
      return;
    sum = added;
  }
  for (std::int64_t place = 0; place < 2 * terms - 1; ++place) graph_.remove(graph_.ahead(place));
  graph_.become(sum, {rows, weights}, [=, &kernels = graph_.kernels](const ggml_tensor* out, Share share) {
    for (std::int64_t token = share.begin(out->ne[1]); token < share.end(out->ne[1]); ++token)
      kernels.weigh(row_at(rows, 0, token), row_at(weights, 0, token), terms, row_at(out, token), out->ne[0]);
  });
}

}  // namespace millrace::engine::cpu
