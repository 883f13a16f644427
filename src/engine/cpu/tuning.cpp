#include "engine/cpu/tuning.h"

#include "cluster/costs.h"
#include "engine/cpu/attention.h"
#include "engine/cpu/packing.h"
#include "engine/cpu/products.h"
#include "engine/cpu/recurrence.h"
#include "engine/cpu/rows.h"

namespace millrace::engine::cpu {

std::size_t KernelTuning::packed_bytes(const ggml_tensor& matrix) const {
  const std::optional<PackedMatrix> layout = layout_of(matrix, kernels_);
  return layout && matrix.ne[3] == 1 ? matrix.ne[2] * bytes_of(*layout) : 0;
}

void KernelTuning::pack(ggml_tensor& matrix, std::int64_t first_row, std::span<const char> rows) const {
  const PackedMatrix layout = *layout_of(matrix, kernels_);
  mark_packed(matrix);
  for (std::size_t offset = 0; offset < rows.size(); offset += matrix.nb[1])
    pack_row(layout, static_cast<std::byte*>(matrix.data), first_row++,
             reinterpret_cast<const std::byte*>(&rows[offset]));
}

std::shared_ptr<void> KernelTuning::rewrite(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                            const llama::Visibilities& visibilities) const {
  GraphEditor graph(kernels_, arena, nodes);
  ProductRewriter products(graph);
  RowRewriter rows(graph);
  while (ggml_tensor* node = graph.next()) {
    if (products.replace(node)) continue;
    if (node->view_src != nullptr || node->src[0] == nullptr || !has_float_rows(node->src[0])) continue;
    if (node->op == GGML_OP_FLASH_ATTN_EXT) replace_attention(graph, node, visibilities);
    if (node->op == GGML_OP_GATED_DELTA_NET) replace_delta_rule(graph, node);
    if (node->op == GGML_OP_SSM_CONV) replace_convolution(graph, node);
    rows.replace_if_known(node);
  }
  return graph.finish();
}

llama::HostProducts KernelTuning::rewrite_products(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                                   int threads) const {
  GraphEditor graph(kernels_, arena, nodes);
  ProductRewriter products(graph);
  llama::HostProducts found;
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
  // Such a node only holds the memory for a product that another node computes.
  std::ranges::copy_if(nodes, std::back_inserter(found.on_cpu), [](const ggml_tensor* node) {
    return node->op == GGML_OP_RESHAPE && node->view_src == nullptr;
  });
  return found;
}

}  // namespace millrace::engine::cpu
