#pragma once

#include "engine/operations.h"
#include "engine/paged_engine.h"

namespace millrace::engine {

// The real engine. It cuts a batch into passes, and logits into chunks, that keep its working memory bounded.
class Stage final : public PagedEngine {
 public:
  Stage(const WeightSource& source, const Options& options);

  std::vector<std::span<const float>> run(std::span<const Entry> batch,
                                          const LogitsHandler& on_logits) override;
  [[nodiscard]] std::string kernels() const override { return kernels_; }

  // These let the ends and a long context be timed by themselves.
  [[nodiscard]] const Weights& weights() const { return weights_; }
  void run_head(std::span<const float> hidden,
                const std::function<void(int row, std::span<float>)>& on_logits);
  void grow_without_computing(const Entry& entry);

 private:
  void run_layers(std::span<const Entry> batch, std::span<const std::size_t> order);
  void run_pass(const Pass& pass, std::span<float> rows);
  void report_logits(std::span<const Entry> batch, std::span<const std::span<const float>> outputs,
                     const LogitsHandler& on_logits);

  model::Shape shape_;
  Backend backend_;
  std::string kernels_;
  Weights weights_;
  std::unique_ptr<Operations> operations_;
  int pass_tokens_;
  std::int64_t pass_blocks_;

  Graph layer_graph_;
  std::vector<ggml_tensor*> layer_inputs_;  // One for each entry layer.
  Graph head_graph_;
  ggml_tensor* head_input_ = nullptr;
  std::vector<float> rows_;  // The batch's inputs in order of entry layer, replaced by its outputs.
  std::vector<float> logits_;
};

KvType resolve_kv_type(KvType type, const model::Shape& shape);

}  // namespace millrace::engine
