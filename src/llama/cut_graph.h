#pragma once

#include <memory>
#include <span>
#include <vector>

#include "llama/banded_attention.h"
#include "llama/runner.h"
#include "llama/shortlists.h"
#include "llama/weightless_model.h"

namespace millrace::llama {

// What all of a runner's graphs over one cache have in common.
struct GraphSetup {
  const WeightlessModel& model;
  const GraphTraits& traits;
  const Settings& settings;
  std::optional<Reach> reach;  // Only on a GPU, and only if the model can attend in bands.
};

// One batch shape's graph, with only the nodes of some layers. It can run any batch that fits() it.
class CutGraph {
 public:
  // Builds the graph from layer `entry` to the end of the stage. An `entry` equal to the model's number of
  // layers means the MTP layer. Throws Error.
  CutGraph(const GraphSetup& setup, int entry, BatchShape shape, const llama_ubatch& batch,
           const llama_memory_context_i& cache);

  // Whether this graph can run the batch from layer `entry`. If so, the batch has been padded to the graph's
  // shape.
  [[nodiscard]] bool fits(int entry, Microbatch& batch);
  [[nodiscard]] const BatchShape& shape() const { return shape_; }
  [[nodiscard]] ggml_cgraph* nodes() const { return graph_->get_gf(); }
  // The nodes that must run on a given back end, whatever ggml's scheduler would choose.
  [[nodiscard]] const std::vector<std::pair<ggml_tensor*, ggml_backend_t>>& pins() const { return pins_; }

  [[nodiscard]] ggml_tensor* logits() const { return logits_; }  // Null before the last stage.
  [[nodiscard]] const std::optional<Shortlists>& shortlists() const { return shortlists_; }
  // All that the host reads after every run.
  [[nodiscard]] std::vector<ggml_tensor*> results() const;

  // Fills the graph's inputs, which must have memory by now. `activations` has a row for each of `rows`, of
  // which `batch` is a part.
  void set_inputs(Microbatch& batch, std::span<const Row> rows, std::span<const float> activations,
                  CellLists& lists);
  // `places` has the row of `activations` for each real token, and `values_of` gives one of results().
  void get_outputs(std::span<const std::int32_t> places, std::span<float> activations,
                   const std::function<const float*(const ggml_tensor*)>& values_of) const;

 private:
  // A tensor that crosses a cut, and its place in the rows of activations.
  struct Port {
    ggml_tensor* tensor;
    Crossing layout;
    std::int64_t offset;  // Where the tensor's values begin in a token's row of activations, in floats.
    std::int64_t row_values;
  };

  static std::vector<Port> ports(const std::vector<ggml_tensor*>& tensors, const GraphTraits& traits,
                                 int layer, std::int64_t tokens);
  template <typename Copy>
  void for_each_piece(const Port& port, std::span<const std::int32_t> places, const Copy& copy) const;
  void cut(std::vector<ggml_tensor*>& kept);
  void adapt_to_gpu(std::vector<ggml_tensor*>& kept, const llama_memory_context_i& cache);
  void replace_nodes(const std::vector<ggml_tensor*>& kept);

  const GraphSetup& setup_;
  int entry_;
  BatchShape shape_;
  std::unique_ptr<llm_graph_result> graph_;
  Masks masks_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  ggml_tensor* logits_ = nullptr;
  std::shared_ptr<void> rewritten_;
  std::vector<BandedAttention> attention_;  // One for each element of shape_.attention.
  std::optional<Shortlists> shortlists_;
  std::vector<std::pair<ggml_tensor*, ggml_backend_t>> pins_;
};

}  // namespace millrace::llama
