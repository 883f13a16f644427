#pragma once

#include <ggml.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/cpu/kernels.h"
#include "engine/cpu/shares.h"

namespace millrace::engine::cpu {

inline bool has_float_rows(const ggml_tensor* tensor) {
  return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}
inline bool is_floats(const ggml_tensor* tensor) {
  return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor);
}
// Whether `row` is a weight with one value for each column of `rows`.
inline bool is_row_for(const ggml_tensor* row, const ggml_tensor* rows) {
  return is_floats(row) && row->op == GGML_OP_NONE && (row->flags & GGML_TENSOR_FLAG_INPUT) == 0 &&
         row->ne[0] == rows->ne[0] && ggml_nrows(row) == 1;
}
inline float parameter(const ggml_tensor* node, int index) {
  return std::bit_cast<float>(node->op_params[index]);
}

inline float* floats(const ggml_tensor* tensor) {
  return tensor == nullptr ? nullptr : static_cast<float*>(tensor->data);
}
inline float* row_at(const ggml_tensor* tensor, std::int64_t second, std::int64_t third = 0,
                     std::int64_t fourth = 0) {
  return reinterpret_cast<float*>(static_cast<char*>(tensor->data) + second * tensor->nb[1] +
                                  third * tensor->nb[2] + fourth * tensor->nb[3]);
}

// Returns this thread's scratch memory, aligned to a cache line and valid until the thread's next call.
float* scratch_floats(std::size_t count);

// Walks through a graph's nodes, and puts operators of ours in their place. An operator is an object, which
// each of ggml's threads calls with the node and its share of the work.
class GraphEditor {
 public:
  using Sources = std::array<ggml_tensor*, GGML_MAX_SRC - 2>;

  GraphEditor(const Kernels& kernels, ggml_context* arena, std::vector<ggml_tensor*>& nodes);

  const Kernels& kernels;
  ggml_context* const arena;

  ggml_tensor* next();  // Advances to the next node and returns it, or null at the end.
  // The node so many places after the current one, or null.
  [[nodiscard]] ggml_tensor* ahead(std::size_t places) const;
  [[nodiscard]] ggml_tensor* after(const ggml_tensor* node) const;
  // Returns the operators, which must live as long as the graph.
  std::shared_ptr<void> finish();

  template <typename Object, typename... Arguments>
  Object& keep(Arguments&&... arguments) {
    return *static_cast<Object*>(
        kept_.emplace_back(std::make_shared<Object>(std::forward<Arguments>(arguments)...)).get());
  }

  // Makes a node that the operator `run` computes. `run` must have come from keep().
  template <typename Operator>
  ggml_tensor* make(ggml_type type, std::array<std::int64_t, 4> dims, Sources sources, Operator& run) {
    const ggml_custom_op_t call = [](ggml_tensor* node, int thread, int threads, void* object) {
      (*static_cast<Operator*>(object))(node, Share{thread, threads});
    };
    return ggml_custom_4d(arena, type, dims[0], dims[1], dims[2], dims[3], sources.data(), sources.size(),
                          call, GGML_N_TASKS_MAX, &run);
  }

  // Makes `run` the operator of `node`. The node is changed in place, so that its readers need no change.
  template <typename Operator>
  Operator& become(ggml_tensor* node, Sources sources, Operator run) {
    auto& kept = keep<Operator>(std::move(run));
    copy_operator(make(node->type, std::to_array(node->ne), sources, kept), node);
    return kept;
  }
  static void copy_operator(const ggml_tensor* from, ggml_tensor* to);

  // Whether `tensor` is a node that exactly `nodes` nodes read, and that is not an output of the graph.
  [[nodiscard]] bool is_read_by(const ggml_tensor* tensor, int nodes) const;
  // Fuses the next node, if it is the only reader of `result` and applies `op` to it with an operand that
  // `suits`. Then the old `result` is removed, `result` becomes that next node, and the operand is returned.
  // Otherwise returns null.
  ggml_tensor* absorb(ggml_tensor*& result, ggml_op op,
                      bool (*suits)(const ggml_tensor*, const ggml_tensor*));
  bool absorb_unary(ggml_tensor*& result, ggml_unary_op op);
  void remove(const ggml_tensor* node);
  // Notes that `node` has one reader fewer, and removes the node if none is left.
  void release(const ggml_tensor* node);

 private:
  struct Use {
    int readers = 0;
    std::ptrdiff_t place = -1;
  };

  std::vector<ggml_tensor*>& nodes_;  // An element is null where a node has been removed.
  std::size_t next_ = 0;
  std::unordered_map<const ggml_tensor*, Use> uses_;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace millrace::engine::cpu
