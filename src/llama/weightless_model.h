#pragma once

#include <llama-cpp.h>

#include <memory>
#include <optional>
#include <unordered_map>

#include "llama-context.h"
#include "llama-memory.h"
#include "llama-model.h"
#include "llama/group.h"
#include "llama/tensor_split.h"

namespace millrace::llama {

// How a model's layers are spread over devices.
struct Placement {
  std::vector<ggml_backend_dev_t> devices;  // None for the CPU.
  std::vector<float> shares;                // Each device's share of the layers and the head.
  // Whether the devices have equal parts of every layer, in which case `shares` does not apply.
  bool shares_layers = false;
};

// Loads a model whose tensors have no memory. With `any_tensors` the model has every tensor that its keys
// allow. Throws InputError.
llama_model_ptr load_without_weights(const Outline& outline, const Placement& placement,
                                     bool any_tensors = false);

struct CacheShape {
  int cells = 0;
  int sequences = 0;
  int batch_tokens = 0;
  bool mtp = false;  // Whether the cache is for the MTP layer alone.
};

// Builds a model's whole graph, for one device. It holds no weights and no cache.
class WeightlessModel {
 public:
  // With no `gpus`, the model is for the CPU. Throws InputError.
  WeightlessModel(const Outline& outline, const std::vector<ggml_backend_dev_t>& gpus, ggml_type kv_type,
                  bool flash_attention);

  [[nodiscard]] llama_model& model() const { return *model_; }
  [[nodiscard]] llama_context& context() const { return *context_; }
  // Null for the CPU. Several GPUs are one device to ggml, which gives each its part of every tensor.
  [[nodiscard]] ggml_backend_dev_t gpu() const {
    return model_->devices.empty() ? nullptr : model_->devices[0].dev;
  }
  [[nodiscard]] bool spans_gpus() const { return model_->split_mode() == LLAMA_SPLIT_MODE_TENSOR; }
  [[nodiscard]] int layers() const { return static_cast<int>(model_->hparams.n_layer()); }

  [[nodiscard]] bool has_mtp() const;
  // Makes later graphs keep each token's hidden state for the MTP layer, in a tensor in `memory` that has
  // `rows` rows and a spare one.
  void feed_mtp(int rows, ggml_backend_buffer_type_t memory);
  // Null until feed_mtp() is called.
  [[nodiscard]] const ggml_tensor* mtp_states() const { return mtp_states_; }

  // Shrinks the model to one member's share. `group` and `traits` must outlive the model.
  void join(Group& group, const GraphTraits& traits);
  [[nodiscard]] Group* group() const { return group_; }  // Null unless join() was called.
  [[nodiscard]] const Shards& shards() const { return shards_; }

  // The layer that a weight of the file belongs to, or -1 for none. Empty for any other tensor.
  [[nodiscard]] std::optional<int> layer_of(const ggml_tensor* weight) const;

  // Makes a cache on the devices that `placed`, a copy of this model, gives its layers. Without `placed`, the
  // cache has no memory.
  [[nodiscard]] llama_memory_ptr make_cache(CacheShape shape, const llama_model* placed = nullptr) const;
  // Graphs from now on are for such a cache, and for sequences of up to `context` tokens.
  void configure(CacheShape shape, int context);

  // Builds the model's graph, or its MTP layer's, with room for `added` more tensors.
  [[nodiscard]] std::unique_ptr<llm_graph_result> build(const llama_ubatch& batch,
                                                        const llama_memory_context_i& cache, bool mtp,
                                                        int added = 0) const;
  [[nodiscard]] llm_graph_params parameters(llm_graph_result& graph, const llama_ubatch& batch,
                                            const llama_memory_context_i& cache, bool mtp) const;

  // A graph that is only for looking at: `tokens` of each sequence, over a full cache.
  struct Sample {
    std::unique_ptr<llama_batch_allocr> batches;
    llama_memory_context_ptr cache;
    std::unique_ptr<llm_graph_result> graph;
  };
  [[nodiscard]] Sample sample(llama_memory_i& cache, int sequences, int tokens, bool mtp = false) const;

 private:
  llama_model_ptr model_;
  llama_context_ptr context_;
  ggml_type kv_type_;
  bool scales_experts_ = true;
  Group* group_ = nullptr;
  Shards shards_;
  ggml_context_ptr mtp_arena_;
  ggml_backend_buffer_ptr mtp_buffer_;
  ggml_tensor* mtp_states_ = nullptr;
  std::unordered_map<const ggml_tensor*, int> weight_layers_;
};

}  // namespace millrace::llama
