#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "engine/backend.h"
#include "engine/host_memory.h"
#include "model/tensors.h"

namespace millrace::engine {

// Where weights come from: a model's files, or the stand-ins that are timed.
struct WeightSource {
  model::Shape shape;
  std::function<const model::Tensor*(const std::string& name)> find;  // Null if absent.
  std::function<void(const model::Tensor& tensor, std::uint64_t offset, std::span<char> out)> read;
};

struct NormWeights {
  ggml_tensor* weight = nullptr;
  ggml_tensor* bias = nullptr;
};

// A matrix in ggml's hands, or one packed for our kernels, which may stack several of the model's.
struct Matrix {
  ggml_tensor* plain = nullptr;
  cpu::PackedMatrix packed{};
  const cpu::Kernels* kernels = nullptr;
  ggml_tensor* bias = nullptr;
  std::vector<int> output_rows;  // How its product divides into outputs.
};

struct LayerWeights {
  NormWeights attention_norm;
  std::vector<Matrix> query_key_value;
  NormWeights query_norm;
  NormWeights key_norm;
  std::vector<Matrix> attention_output;
  NormWeights feed_forward_norm;
  std::vector<Matrix> gate_up;  // Without a gate, one output.
  std::vector<Matrix> down;
  std::vector<Matrix> router;  // If there is one, the experts replace gate_up and down.
  ggml_tensor* expert_gate = nullptr;
  ggml_tensor* expert_up = nullptr;
  ggml_tensor* expert_down = nullptr;
};

// Rows that are looked up on the host.
struct Table {
  ggml_type type = GGML_TYPE_F32;
  const std::byte* rows = nullptr;
  const cpu::PackedMatrix* packed = nullptr;  // In place of `rows`, when shared with a packed head.
};

// One layer range's weights, on a device.
class Weights {
 public:
  // `spare_bytes` is memory that may be borrowed while loading.
  Weights(const WeightSource& source, LayerRange range, const Backend& backend, std::uint64_t spare_bytes);

  void embed(Token token, int position, std::span<float> out) const;

  std::vector<LayerWeights> layers;
  NormWeights head_norm;
  std::vector<Matrix> head;  // Empty before the last stage.

 private:
  friend class WeightLoader;

  Table tokens_;
  std::optional<Table> positions_;
  std::vector<ggml_context_ptr> contexts_;
  std::vector<ggml_backend_buffer_ptr> buffers_;
  std::optional<HostMemory> host_;
};

}  // namespace millrace::engine
