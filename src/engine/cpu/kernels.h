#pragma once

#include <cstddef>
#include <cstdint>

// The CPU's inner loops. One body of code is compiled once for each instruction set, and one set is chosen at
// run time. A token's results never depend on which other tokens share its batch, or on the thread count.
namespace millrace::engine::cpu {

inline constexpr int kGroup = 32;       // Values that share a scale, as in Q8_0 and Q4_0.
inline constexpr int kPanelRows = 32;   // Matrix rows that are interleaved.
inline constexpr int kWindow = 64;      // Cached tokens that attention takes at a time.
inline constexpr int kMaxQueries = 96;  // That share one reading of them.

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
  const std::byte* next;  // The weights that this thread will read afterwards, to be prefetched. May be null.
};

struct Normalisation {
  const float* weight;
  const float* bias;  // May be null.
  float epsilon;
  bool centred;  // Layer norm, not RMS norm.
};

// The rotation of one head's query or key.
struct Rotation {
  const float* angles;  // `rotated / 2` cosines, then as many sines.
  int rotated;
  bool split_halves;  // Dimension i pairs with i + rotated / 2, not with its neighbour.
};

// Some KV heads' keys or values in a cache: a row in ggml's layout for each cell and head.
struct CacheRows {
  const std::byte* first;
  std::size_t cell_bytes;
  std::size_t head_bytes;
  int size;
};

// The cells that hold positions `first` to `end` of one sequence.
struct Cells {
  const std::int32_t* numbers;
  int first;
  int end;
};

struct Query {
  const float* values;
  float* out;
  int begin;  // The positions that it sees. Neither falls from one query to the next.
  int end;
  const float* sink;  // A score that takes weight and adds no value. May be null.
};

// One sequence's part of the cache, in some neighbouring KV heads.
struct Past {
  CacheRows keys;
  CacheRows values;
  Cells cells;
  int heads;
};

struct Attention {
  Format format;
  Past past;
  Past next;  // What the next call will read, to be prefetched.
  float scale;
  float cap;           // Of the scores; 0 for none.
  const Query* query;  // [KV head][query]. Each head's see the same positions.
  int queries;         // For each KV head.
  float* scratch;      // Of attention_scratch() floats, on a cache line.
};

static constexpr int whole_groups(int size) { return (size + kGroup - 1) / kGroup * kGroup; }
static constexpr int attention_scratch(int key_size, int value_size) {
  return kWindow * whole_groups(key_size) + (kWindow + kMaxQueries) * whole_groups(value_size);
}

struct Kernels {
  const char* name;
  void (*normalise)(const Normalisation& norm, const float* in, float* out, int count);
  void (*swiglu)(const float* gate, const float* up, float* out, int count);
  void (*gelu)(const float* in, float* out, int count);
  void (*rotate)(const Rotation& rotation, const float* in, float* out, int count);
  void (*attend)(const Attention& attention);
  // Both are null where ggml's own matrix kernels are used.
  void (*quantize)(Format weights, const float* in, QuantizedGroup* out, int groups);
  void (*multiply)(const Product& product, int panel);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvxVnniKernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512Kernels;

}  // namespace millrace::engine::cpu
