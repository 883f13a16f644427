#include "engine/cpu/rewriter.h"

#include <map>
#include <set>

#include "base/log.h"
#include "cluster/costs.h"
#include "engine/cpu/attention.h"
#include "engine/cpu/packing.h"
#include "engine/cpu/products.h"
#include "engine/cpu/recurrence.h"
#include "engine/cpu/rows.h"

namespace millrace::engine::cpu {
namespace {

// Fusions match the order of llama.cpp's nodes, so a new llama.cpp can stop one with no change in any result.
// This line shows that, to a developer and to tests/architectures/test_fusions.py.
void log_operators(const std::vector<ggml_tensor*>& nodes) {
  if (!log::enabled(log::Level::kDebug)) return;
  static const std::set kViews = {GGML_OP_NONE, GGML_OP_VIEW, GGML_OP_RESHAPE, GGML_OP_PERMUTE,
                                  GGML_OP_TRANSPOSE};
  std::map<std::string, int> counts;
  for (const ggml_tensor* node : nodes) {
    if (!kViews.contains(node->op)) ++counts[ggml_op_desc(node)];
  }
  std::string text;
  for (const auto& [name, count] : counts) text += std::format(" {}={}", name, count);
  log::debug("the rewritten graph has these operators:{}", text);
}

}  // namespace

std::size_t KernelRewriter::packed_bytes(const ggml_tensor& matrix) const {
  const std::optional<PackedMatrix> layout = layout_of(matrix, kernels_);
  return layout && matrix.ne[3] == 1 ? matrix.ne[2] * bytes_of(*layout) : 0;
}

void KernelRewriter::pack(ggml_tensor& matrix, std::int64_t first_row, std::span<const char> rows) const {
  const PackedMatrix layout = *layout_of(matrix, kernels_);
  mark_packed(matrix);
  for (std::size_t offset = 0; offset < rows.size(); offset += matrix.nb[1])
    pack_row(layout, static_cast<std::byte*>(matrix.data), first_row++,
             reinterpret_cast<const std::byte*>(&rows[offset]));
}

int KernelRewriter::delta_band(int size) const { return takes_delta_rule(size) ? kernels_.delta_band : 1; }

std::shared_ptr<void> KernelRewriter::rewrite(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                              const llama::Visibilities& visibilities) const {
  GraphEditor graph(kernels_, arena, nodes);
  MatmulRewriter products(graph);
  RowRewriter rows(graph);
  while (ggml_tensor* node = graph.next()) {
    if (products.replace(node)) continue;
    if (node->view_src != nullptr || node->src[0] == nullptr || !has_float_rows(node->src[0])) continue;
    if (node->op == GGML_OP_FLASH_ATTN_EXT) replace_attention(graph, node, visibilities);
    if (node->op == GGML_OP_GATED_DELTA_NET) replace_delta_rule(graph, node);
    if (node->op == GGML_OP_SSM_CONV) replace_convolution(graph, node);
    rows.replace_if_known(node);
  }
  std::shared_ptr<void> operators = graph.finish();
  log_operators(nodes);
  return operators;
}

llama::HostMatmuls KernelRewriter::rewrite_matmuls(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                                   int threads) const {
  GraphEditor graph(kernels_, arena, nodes);
  MatmulRewriter products(graph);
  llama::HostMatmuls found;
  while (ggml_tensor* node = graph.next()) {
    const bool is_sent = node->op == GGML_OP_MUL_MAT_ID &&
                         ggml_nrows(node) >= cluster::kSentTokensPerThread * threads * node->src[0]->ne[2];
    if (!is_sent) {
      products.replace(node);
    } else if (products.unpack_matrix(node)) {
      found.on_gpu.push_back(node);
    }
  }
  found.operators = graph.finish();
  // A reshape that is no view only holds the memory for a matmul that another node computes.
  std::ranges::copy_if(nodes, std::back_inserter(found.on_cpu), [](const ggml_tensor* node) {
    return node->op == GGML_OP_RESHAPE && node->view_src == nullptr;
  });
  return found;
}

}  // namespace millrace::engine::cpu
