#pragma once

#include <ggml.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

namespace millrace::llama {

// What a causal or windowed mask says, without the mask: the cache cells that each token of the batch attends
// to.
struct Visibility {
  struct Token {
    // The cells of the token's sequence, in order of position from `first` on.
    const std::int32_t* cells = nullptr;
    int first = 0;
    int begin = 0;  // The token sees the positions from `begin` up to `end`.
    int end = 0;
  };
  std::vector<Token> tokens;
};

// Visibilities, keyed by the mask that each stands for. They are filled before every run of their graph.
using Visibilities = std::map<const ggml_tensor*, Visibility>;

// The matmuls of a GPU's graph whose matrices are packed in main memory.
struct HostMatmuls {
  std::shared_ptr<void> operators;  // The operators must live as long as the graph.
  std::vector<ggml_tensor*> on_cpu;
  std::vector<ggml_tensor*> on_gpu;
};

// Faster CPU kernels, which take the place of some of a graph's nodes.
class GraphRewriter {
 public:
  virtual ~GraphRewriter() = default;

  // The packed size of a matrix that is only multiplied or looked up. 0 leaves the matrix to ggml.
  [[nodiscard]] virtual std::size_t packed_bytes(const ggml_tensor& matrix) const = 0;
  // Packs `rows`, which are whole rows in ggml's layout, into the matrix from `first_row` on.
  virtual void pack(ggml_tensor& matrix, std::int64_t first_row, std::span<const char> rows) const = 0;

  // The kernels keep a state of the delta rule, which has `size` keys and values, as [band][key][value]. This
  // is how many values a band has. With 1, that is ggml's own layout.
  [[nodiscard]] virtual int delta_band(int size) const = 0;

  // May change nodes, give them new sources, and remove those that nothing then needs. A mask that no node
  // reads is not filled. What it returns must live as long as the graph.
  [[nodiscard]] virtual std::shared_ptr<void> rewrite(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                                      const Visibilities& visibilities) const = 0;
  // Takes over only the matmuls with packed experts. Where `threads` threads would take longer over the batch
  // than sending the experts to the GPU, the experts are unpacked for the GPU instead.
  [[nodiscard]] virtual HostMatmuls rewrite_matmuls(ggml_context* arena, std::vector<ggml_tensor*>& nodes,
                                                    int threads) const = 0;
};

}  // namespace millrace::llama
