#pragma once

#include <cstddef>
#include <cstdint>

// The CPU's inner loops. One body of code is compiled once for each instruction set, and one set is chosen at
// run time. A token's results never depend on which other tokens share its batch, or on the thread count.
namespace millrace::engine::cpu {

inline constexpr int kGroup = 32;        // Values that share a scale, as in Q8_0 and Q4_0.
inline constexpr int kPanelRows = 32;    // Matrix rows that are interleaved.
inline constexpr int kBlockTokens = 16;  // kKvBlockTokens.
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kMaxQueries = 6;

enum class Format { kF32, kF16, kBf16, kQ8, kQ4 };

static constexpr bool is_quantized(Format format) { return format == Format::kQ8 || format == Format::kQ4; }

// Rows are padded to whole panels. Quantized, a panel holds for each group of columns its rows' F16 scales,
// then the rows' bytes, four of each row at a time, Q8_0's with 128 added. Otherwise it holds one column
// after another.
struct PackedMatrix {
  const std::byte* data;
  Format format;
  int rows;
  int columns;
  std::size_t panel_bytes;
};

struct QuantizedGroup {
  std::int8_t values[kGroup];
  float scale;
  std::int32_t correction;  // -128 times the values' sum, which undoes the weights' offset.
};

// out = matrix * input + bias + residual, for each token.
struct Product {
  PackedMatrix matrix;
  const void* input;  // Rows of QuantizedGroup for a quantized matrix, else of float.
  int tokens;
  const float* bias;      // May be null.
  const float* residual;  // May be null.
  float* out;
};

struct Normalisation {
  const float* weight;  // Null for none at all.
  const float* bias;    // May be null.
  float epsilon;
  bool centred;  // Layer norm, not RMS norm.
};

// A page is one block's keys and then values for one head of one layer. Keys lie dimension by dimension, so
// that one vector holds many tokens, and values token by token. In kQ8 each half ends with its F16 scales.
struct PageLayout {
  Format format;
  int head_size;
  int padded_size;
  std::size_t half_bytes;
};

// Norm, rotation and scaling of one head's query or key.
struct HeadTransform {
  Normalisation norm;
  const float* rotation;  // `rotated / 2` cosines, then as many sines.
  int rotated;
  bool split_halves;  // Dimension i pairs with i + rotated / 2, not with its neighbour.
  float scale;
};

// One sequence's pages for one head of one layer.
struct Pages {
  const std::byte* first;  // The page in block 0.
  const std::int32_t* blocks;
  int tokens;
};

// Queries of one sequence that share a KV head.
struct Attention {
  PageLayout layout;
  std::size_t block_bytes;
  Pages pages;
  Pages next;  // What the next call will probably read, to be prefetched.
  int queries;
  const float* query[kMaxQueries];
  float* out[kMaxQueries];
  int length[kMaxQueries];  // Tokens that each may see; never falling.
};

struct Kernels {
  const char* name;
  void (*normalise)(const Normalisation& norm, const float* in, float* out, int count);
  void (*swiglu)(const float* gate, const float* up, float* out, int count);
  void (*gelu)(const float* in, float* out, int count);
  void (*transform_head)(const HeadTransform& transform, const float* in, float* out, int count);
  void (*store)(const PageLayout& layout, std::byte* page, int slot, const float* key, const float* value);
  void (*attend)(const Attention& attention);
  // Both are null where ggml's own matrix kernels are used.
  void (*quantize)(const float* in, QuantizedGroup* out, int groups);
  void (*multiply)(const Product& product, int first_panel, int end_panel);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvxVnniKernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512Kernels;

}  // namespace millrace::engine::cpu
