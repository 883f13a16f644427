#pragma once

#include <set>
#include <string>
#include <vector>

#include "llama/weightless_model.h"

namespace millrace::llama {

inline ggml_tensor* storage_of(ggml_tensor* tensor) { return tensor->view_src ? tensor->view_src : tensor; }
inline bool is_view(const ggml_tensor* tensor) {
  return tensor->op == GGML_OP_VIEW || tensor->op == GGML_OP_RESHAPE || tensor->op == GGML_OP_PERMUTE ||
         tensor->op == GGML_OP_TRANSPOSE;
}

// The layer in a cache tensor's name, or -1.
int cache_layer(const ggml_tensor* tensor);

// Finds where a model's graph can be cut. Tensors are ordered as the model's code made them, and a point is a
// place in that order. The cut before a layer lies after the last use of an earlier layer's weights or caches
// and before the first use of its own or a later layer's, where the fewest activations are live. Counts
// decide, and not sizes, so that the graphs of all batches agree.
class Liveness {
 public:
  Liveness(llm_graph_result& graph, const WeightlessModel& model);

  // Why the graph cannot be cut before `layer`. Empty if it can.
  [[nodiscard]] std::string obstacle(int layer) const;
  // The point of the cut before `layer`. Throws Error if there is no such cut. The model's two ends count as
  // cuts.
  [[nodiscard]] int point(int layer) const;
  // The activations that are made before the point and used after it.
  [[nodiscard]] std::vector<ggml_tensor*> crossing(int point) const;

  // The nodes, in the graph's order, that take a batch from `entry` to `end`. A recurrent cache moves other
  // sequences' states inside the graph, so those moves are kept from `held` on.
  [[nodiscard]] std::vector<ggml_tensor*> nodes_between(int held, int entry, int end) const;

  [[nodiscard]] const std::vector<ggml_tensor*>& nodes() const { return nodes_; }
  [[nodiscard]] std::set<ggml_tensor*> caches(const WeightlessModel& model) const;
  // Whether the tensor is a weight or a cache, or a view of one.
  [[nodiscard]] bool is_stored(ggml_tensor* tensor) const { return place(storage_of(tensor)) < 0; }
  // The tensor's index in the order of creation, or -1 for a tensor that the graph did not make.
  [[nodiscard]] int place(const ggml_tensor* tensor) const;

 private:
  enum Source : std::uint8_t { kInput = 1, kWeight = 2, kCache = 4 };
  struct Value {
    ggml_tensor* tensor = nullptr;
    int sources = 0;
    int last_use = -1;

    // Only activations cross a cut. Every stage computes the other values for itself: masks, position tables
    // and constants.
    [[nodiscard]] bool is_activation() const {
      return (sources & kCache) != 0 || (sources & (kInput | kWeight)) == (kInput | kWeight);
    }
  };

  void follow(ggml_tensor* node, const WeightlessModel& model);
  [[nodiscard]] bool can_cross(const Value& value) const;
  [[nodiscard]] std::pair<int, int> gap(int layer) const;

  std::vector<Value> values_;
  std::vector<ggml_tensor*> nodes_;
  // For each layer, the place of the first node that uses its weights or caches.
  std::vector<int> first_use_;
  std::vector<int> last_use_;
  std::vector<int> live_;  // The number of live activations at each point.
  std::ptrdiff_t stride_ = static_cast<std::ptrdiff_t>(ggml_tensor_overhead());
};

}  // namespace millrace::llama
