#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/types.h"
#include "llama/masks.h"
#include "llama/weightless_model.h"

namespace millrace::llama {

// One batch shape's graph, with only the nodes of some layers. It can run any batch that fits() it.
class CutGraph {
 public:
  // Runs from `entry` to the end of `held`. An `entry` of the model's end is its MTP layer. `tuning` may be
  // null. Throws Error.
  CutGraph(const WeightlessModel& model, const Anatomy& anatomy, LayerRange held, int entry,
           const llama_ubatch& batch, const llama_memory_context_i& cache, const Tuning* tuning);

  [[nodiscard]] bool fits(const WeightlessModel& model, int entry, const llama_ubatch& batch,
                          const llama_memory_context_i& cache);
  [[nodiscard]] ggml_cgraph* nodes() const { return graph_->get_gf(); }
  [[nodiscard]] ggml_tensor* logits() const { return logits_; }  // Null before the last stage.

  // Once the graph has memory. `rows` has one for each token of the caller's batch, of which `batch` is a
  // part.
  void set_inputs(const llama_ubatch& batch, std::span<const float> rows);
  void get_outputs(const llama_ubatch& batch, std::span<float> rows);

 private:
  struct Port {
    ggml_tensor* tensor;
    Crossing layout;
    std::int64_t offset;  // In a row.
    std::int64_t row_values;
  };

  static std::vector<Port> ports(const std::vector<ggml_tensor*>& tensors, const Anatomy& anatomy, int layer,
                                 std::int64_t tokens);
  template <typename Copy>
  static void for_each_piece(const Port& port, const llama_ubatch& batch, const Copy& copy);
  void replace_nodes(const std::vector<ggml_tensor*>& kept);

  int entry_;
  std::unique_ptr<llm_graph_result> graph_;
  Masks masks_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  ggml_tensor* logits_ = nullptr;
  std::shared_ptr<void> tuned_;
  std::vector<float> staging_;
};

}  // namespace millrace::llama
