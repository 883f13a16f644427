#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/graph.h"
#include "engine/weights.h"

namespace millrace::engine {

// Consecutive tokens of one sequence, as consecutive rows of a pass.
struct Slice {
  int row;
  int tokens;
  int position;
  int layer;  // Where it enters, counted from the first held.
  std::span<const std::int32_t> blocks;
};

// One trip through the layers. Slices are in order of entry layer, so each layer sees the first so many rows.
using Pass = std::vector<Slice>;

struct KvSize {
  KvType type;
  int layers;
  int blocks;
};

// The parts of a layer that our CPU kernels do one way and ggml's operators another, the KV cache among them.
// Tensors are F32, a row for each token; arguments may be views of part of each row.
class Operations {
 public:
  virtual ~Operations() = default;

  // For each pass: prepare(), then the calls that describe a graph unless the last one's signature is the
  // same, then upload(). The pass outlives its computation.
  virtual void prepare(const Pass& pass, Graph::Signature& signature) = 0;
  virtual void begin_graph(ggml_context* context) = 0;
  virtual void upload() = 0;

  virtual ggml_tensor* normalise(ggml_context* context, ggml_tensor* x, const NormWeights& norm) = 0;
  virtual ggml_tensor* activate(ggml_context* context, ggml_tensor* gate_or_null, ggml_tensor* up) = 0;
  // Norms and rotates queries and keys, stores keys and values, and attends.
  virtual ggml_tensor* attend(ggml_context* context, int layer, ggml_tensor* query, ggml_tensor* key,
                              ggml_tensor* value) = 0;

  virtual void copy_block(int from, int to) = 0;
};

// `shape` and `weights` must outlive the result.
std::unique_ptr<Operations> make_ggml_operations(const model::Shape& shape, const Weights& weights, KvSize kv,
                                                 const Backend& backend);

}  // namespace millrace::engine
