#pragma once

#include <cstddef>
#include <cstdint>

// The CPU's inner loops. One body of code is compiled once for each instruction set, and one set is chosen at
// run time. A token's results never depend on which other tokens share its batch, or on the thread count.
namespace millrace::engine::cpu {

inline constexpr int kGroup = 32;       // Values that share a scale, as in Q8_0 and Q4_0.
inline constexpr int kBlock = 256;      // Values in a block of the K and IQ types.
inline constexpr int kPanelRows = 32;   // Matrix rows that are interleaved.
inline constexpr int kWindow = 64;      // Cached tokens that attention takes at a time.
inline constexpr int kMaxQueries = 96;  // The most queries that share one read of those cached tokens.

// NOLINTBEGIN(readability-identifier-naming): ggml's names.
// The ggml types that the kernels can read.
enum class Format {
  kF32,
  kF16,
  kBf16,
  kQ8_0,
  kQ5_0,
  kQ4_0,
  kMxfp4,
  kIq4_NL,
  kIq4_XS,
  kQ2_K,
  kQ3_K,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIq2_XXS,
  kIq2_XS,
  kIq2_S,
  kIq3_XXS,
  kIq3_S
};
// NOLINTEND(readability-identifier-naming)

// How a matmul's input is rounded to bytes. Weights are multiplied as positive bytes, with an offset added.
enum class Rounding {
  kNone,
  kBlocks,  // One scale for a block. The offset is 32, unless the type has minimums.
  kNarrow,  // A scale for each group, and an offset of 16.
  kWide,    // A scale for each group, and an offset of 128.
  // A scale for each group and an offset of 128, for weights with a scale for each half of a group.
  kWideHalves
};

static constexpr Rounding rounding_for(Format format) {
  using enum Format;
  if (format <= kBf16) return Rounding::kNone;
  if (format == kQ5_0 || format == kQ4_0 || format == kMxfp4) return Rounding::kNarrow;
  if (format == kIq2_XS || format == kIq2_S) return Rounding::kWideHalves;
  return (format >= kQ2_K && format <= kQ6_K) || format == kIq3_S ? Rounding::kBlocks : Rounding::kWide;
}

// Rows are padded to whole panels, and a panel is one or more strips of rows. A strip holds ggml's own bytes,
// a piece of each row at a time: one value of a float type, one scale, or four bytes of codes. Q8_0's codes
// have 128 added. The panels' first strips come first in memory, then their second, and so on, so that a core
// fetches that many runs of memory at once.
struct PackedMatrix {
  const std::byte* data;
  Format format;
  int rows;  // The rows of one expert's matrix, or of one head's.
  int columns;
  int strip_rows;
  std::size_t strip_bytes;
  std::size_t run_bytes;          // The distance from one of a panel's strips to the next.
  const std::uint32_t* codebook;  // Only the IQ2 and IQ3 types have a codebook.
};

// 256 input values of one token, rounded to bytes.
struct RoundedBlock {
  std::int8_t values[kBlock];
  std::int16_t group_sums[kBlock / kGroup];
  float scales[kBlock / kGroup];
  // The initial value of each dot product, which undoes the weights' offset.
  std::int32_t starts[2 * kBlock / kGroup];
  std::int16_t half_sums[2 * kBlock / kGroup];
};

// Where a panel's sums go: token i's to row places[i] of `out`, with that row of `residual` added.
struct Placing {
  const float* sums;
  const int* places;
  int count;
  int values;  // How many of each token's kPanelRows sums are real and not padding.
  std::size_t row_values;
  const float* residual;  // May be null.
  float* out;
};

// The arguments for multiplying one panel by some tokens, and adding the results to `sums`.
struct Matmul {
  const PackedMatrix& matrix;
  const std::byte* panel;  // The panel's first strip.
  const std::byte* next;   // The panel that this thread will read afterwards, to be prefetched. May be null.
  std::size_t next_run_bytes;
  const void* input;  // RoundedBlock [block][token] for a quantized matrix, else float [token][column].
  int input_tokens;
  const int* tokens;  // The indices in `input` of the `count` tokens to multiply.
  int count;
  float* sums;             // [count][kPanelRows]
  const Placing* placing;  // Where the sums will be written, to be prefetched. May be null.
};

// out = activation(gate) * up
struct Gating {
  enum class Kind { kSilu, kGelu, kClamped };  // kClamped is the activation of gpt-oss.
  Kind kind;
  float slope = 0;
  float limit = 0;
};

struct Normalisation {
  const float* weight;
  const float* bias;  // May be null.
  float epsilon;
  bool centred;  // True for layer norm, false for RMS norm.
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
  // The query sees the positions from `begin` up to `end`. Neither bound decreases from one query to the
  // next.
  int begin;
  int end;
  const float* sink;  // The attention sink, a score that takes softmax weight and adds no value. May be null.
};

// One sequence's part of the cache, in some neighbouring KV heads.
struct CachedKv {
  CacheRows keys;
  CacheRows values;
  Cells cells;
  int heads;
};

// The arguments for attending with some queries to one sequence's cache.
struct Attention {
  Format format;
  CachedKv past;
  CachedKv next;  // What the next call will read, to be prefetched.
  float scale;
  float cap;           // The soft cap on the scores, or 0 for none.
  const Query* query;  // [KV head][query]. The queries of every head see the same positions.
  int queries;         // The number of queries for each KV head.
  float* scratch;      // Room for attention_scratch() floats, aligned to a cache line.
};

static constexpr int whole_groups(int size) { return (size + kGroup - 1) / kGroup * kGroup; }
static constexpr int attention_scratch(int key_size, int value_size) {
  return (kWindow + kMaxQueries) * (whole_groups(key_size) + whole_groups(value_size));
}

// Rows of floats, one for each token.
struct TokenRows {
  float* first;
  std::size_t stride;

  [[nodiscard]] __attribute__((always_inline)) float* operator[](int token) const {
    return first + token * stride;
  }
};

// One head of the gated delta rule, for some tokens of one sequence. Its state is a square of `size`, a
// multiple of kGroup, in a layout of the kernel's own. `from` may be `to`.
struct DeltaHead {
  TokenRows queries;
  TokenRows keys;
  TokenRows values;
  TokenRows log_decays;
  TokenRows rates;  // One value for each token.
  TokenRows out;
  const float* from;
  float* to;
  int size;
  int tokens;
  bool decay_by_key;  // Whether each of a key's dimensions has its own decay.
};

inline constexpr int kMostDeltaSize = 256;
inline constexpr int kMostTaps = 8;
inline constexpr int kConvolutionChannels = 256;

// A causal convolution over time, of at most kConvolutionChannels channels of one sequence.
struct Convolution {
  const float* weights;  // [channel][tap]
  const float* history;  // [channel][tap - 1]
  const float* bias;     // May be null.
  TokenRows in;
  TokenRows out;
  int channels;
  int taps;
  int tokens;
  bool silu;
};

// The entry points of the kernels that were compiled for one instruction set.
struct Kernels {
  const char* name;
  void (*normalise)(const Normalisation& norm, const float* in, float* out, int count);
  void (*gate)(const Gating& gating, const float* gate, const float* up, float* out, int count);
  void (*gelu)(const float* in, float* out, int count);
  void (*rotate)(const Rotation& rotation, const float* in, float* out, int count);
  // Writes the weighted sum of `terms` consecutive rows to `out`.
  void (*weigh)(const float* rows, const float* weights, int terms, float* out, int count);
  void (*attend)(const Attention& attention);
  void (*delta_rule)(const DeltaHead& head);
  int delta_band;  // As in llama::GraphRewriter.
  void (*convolve)(const Convolution& convolution);
  // These are zero where ggml's own matrix kernels are used.
  int strip_rows;
  void (*round)(Rounding rounding, const float* in, int count, RoundedBlock& out);
  void (*multiply)(const Matmul& product);
  void (*place)(const Placing& placing);
};

extern const Kernels kPortableKernels;
extern const Kernels kNeonKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvxVnniKernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512Kernels;

}  // namespace millrace::engine::cpu
