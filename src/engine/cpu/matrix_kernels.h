#pragma once

#include "engine/cpu/byte_products.h"
#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// Products with packed matrices, for AVX2 and AVX-512. A vector's lanes are rows of the matrix, so no sum
// crosses lanes, and a tile of tokens shares each load of weights. While one panel is multiplied the next is
// prefetched, at an even pace, so that memory and arithmetic overlap.
namespace millrace::engine::cpu {

constexpr int kTileVectors = 2;
constexpr int kTileRows = kTileVectors * kLanes;
constexpr int kQuantizedTile = kLanes == 16 ? 6 : 4;  // Tokens.
constexpr int kFloatTile = kLanes == 16 ? 12 : 6;

#if defined(__AVX512F__)
static inline void put_bytes(std::int8_t* to, Ints values) {
  put(to, _mm512_cvtsepi32_epi8(__m512i(values)));
}
#else
static inline void put_bytes(std::int8_t* to, Ints values) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}
#endif

template <int... kLane>
static inline Floats neighbours(Floats values, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, (kLane ^ 1)...);
}

static void quantize(Format format, const float* in, QuantizedGroup* out, int groups) {
  const bool bounds_pairs = format == Format::kQ8 && kPairsMustFit;
  for (int g = 0; g < groups; ++g, in += kGroup) {
    Floats largest{};
    for (int i = 0; i < kGroup; i += kLanes) {
      const Floats values = load(in + i);
      const Floats pairs = values + neighbours(values, std::make_integer_sequence<int, kLanes>());
      largest = greater(largest, greater(magnitude(values), bounds_pairs ? magnitude(pairs) : Floats{}));
    }
    out[g].scale = greatest_of(largest) * (1.0F / 127);
  }
  in -= groups * kGroup;
  for (int g = 0; g < groups; ++g, in += kGroup) {
    const float inverse = 1 / (out[g].scale + 1e-35F);
    Ints sum{};
    for (int i = 0; i < kGroup; i += kLanes) {
      const Ints values = round_to_ints(load(in + i) * inverse);
      put_bytes(out[g].values + i, values);
      sum += values;
    }
    out[g].correction = static_cast<std::int32_t>(sum_of(to_floats(sum)) * -128);
  }
}

// kTileRows rows of one panel, against a few tokens.
struct Tile {
  const std::byte* panel;
  int row;  // In the matrix.
  int token;
  const std::byte* ahead;  // Prefetching goes on from here,
  int lines;               // this many lines for each group of columns.
};

// Into the first-level cache, though a panel may not fit: asking for the second is slower on a busy bus.
static inline void prefetch(const std::byte*& ahead, int lines) {
  for (int i = 0; i < lines; ++i, ahead += kLineBytes) __builtin_prefetch(ahead);
}

__attribute__((noinline)) static void finish_some(const Product& product, int token, int row, Floats sum) {
  const int left = product.matrix.rows - row;
  const std::size_t place = static_cast<std::size_t>(token) * product.matrix.rows + row;
  if (product.bias != nullptr) sum += load_some(product.bias + row, left);
  if (product.residual != nullptr) sum += load_some(product.residual + place, left);
  put_some(product.out + place, sum, left);
}

template <int kTokens>
__attribute__((always_inline)) static inline void finish(const Product& product, const Tile& tile,
                                                         const Floats (&sums)[kTokens][kTileVectors]) {
  const std::size_t rows = product.matrix.rows;
  const std::size_t first = tile.token * rows + tile.row;
  const bool whole = tile.row + kTileRows <= product.matrix.rows;
  const float* bias = product.bias;
  const float* residual = product.residual;
  float* out = product.out;
  const int row = tile.row;
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kTileVectors; ++i) {
    const int lane = i % kTileVectors * kLanes;
    Floats sum = sums[i / kTileVectors][i % kTileVectors];
    if (!whole) {
      finish_some(product, tile.token + i / kTileVectors, row + lane, sum);
      continue;
    }
    const std::size_t place = first + i / kTileVectors * rows + lane;
    if (bias != nullptr) sum += load(bias + row + lane);
    if (residual != nullptr) sum += load(residual + place);
    put(out + place, sum);
  }
}

// Weights 4 * step to 4 * step + 3 of each row, a byte each.
template <Format kFormat>
static inline Words load_weights(const std::byte* bytes, int step) {
  if constexpr (kFormat == Format::kQ8) return load<Words>(bytes + step * kPanelRows * 4);
  const auto both = load<Words>(bytes + step % 4 * kPanelRows * 4);
  return nibbles(both, step >= 4);
}

template <Format kFormat, int kTokens>
static void multiply_quantized(const Product& product, Tile& tile) {
  constexpr int kGroupBytes = kPanelRows * (2 + (kFormat == Format::kQ8 ? kGroup : kGroup / 2));
  const int groups = product.matrix.columns / kGroup;
  const auto* input = static_cast<const QuantizedGroup*>(product.input) + tile.token * groups;
  const std::byte* scales = tile.panel + tile.row % kPanelRows * 2;
  const std::byte* bytes = tile.panel + kPanelRows * 2 + tile.row % kPanelRows * 4;
  const std::byte* ahead = tile.ahead;
  Floats sums[kTokens][kTileVectors] = {};
  for (int g = 0; g < groups; ++g, ++input, scales += kGroupBytes, bytes += kGroupBytes) {
    prefetch(ahead, tile.lines);
    Ints dots[kTokens][kTileVectors];
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) dots[t][0] = dots[t][1] = first_sum<kFormat>(input[t * groups]);
#pragma GCC unroll 8
    for (int step = 0; step < kGroup / 4; ++step) {
      const Words low = load_weights<kFormat>(bytes, step);
      const Words high = load_weights<kFormat>(bytes + kLanes * 4, step);
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const Ints four = load<std::int32_t>(input[t * groups].values + step * 4) + Ints{};
        dots[t][0] = add_products<kFormat>(dots[t][0], low, four);
        dots[t][1] = add_products<kFormat>(dots[t][1], high, four);
      }
    }
#pragma GCC unroll 2
    for (int v = 0; v < kTileVectors; ++v) {
      Floats scale = load_halves(scales + v * kLanes * 2);
      if constexpr (kFormat == Format::kQ4) scale *= 1.0F / 16;
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const Ints dot = whole_sum<kFormat>(dots[t][v], input[t * groups]);
        sums[t][v] = fused(to_floats(dot), scale * input[t * groups].scale, sums[t][v]);
      }
    }
  }
  tile.ahead = ahead;
  finish(product, tile, sums);
}

template <Format kFormat>
static inline Floats load_floats(const std::byte* from) {
  if constexpr (kFormat == Format::kF32) return load(from);
  if constexpr (kFormat == Format::kF16) return load_halves(from);
  return Floats(load_shorts(from) << 16);
}

template <Format kFormat, int kTokens>
static void multiply_floats(const Product& product, Tile& tile) {
  constexpr int kBytes = kFormat == Format::kF32 ? 4 : 2;
  const int columns = product.matrix.columns;
  const float* input =
      static_cast<const float*>(product.input) + static_cast<std::size_t>(tile.token) * columns;
  const std::byte* weights = tile.panel + tile.row % kPanelRows * kBytes;
  const std::byte* ahead = tile.ahead;
  Floats sums[kTokens][kTileVectors] = {};
  for (int g = 0; g < columns; g += kGroup) {
    prefetch(ahead, tile.lines);
#pragma GCC unroll 1
    for (int i = 0; i < kGroup; ++i, ++input, weights += kPanelRows * kBytes) {
      const Floats low = load_floats<kFormat>(weights);
      const Floats high = load_floats<kFormat>(weights + kLanes * kBytes);
#pragma GCC unroll 12
      for (int t = 0; t < kTokens; ++t) {
        const Floats value = splat(input[t * columns]);
        sums[t][0] = fused(low, value, sums[t][0]);
        sums[t][1] = fused(high, value, sums[t][1]);
      }
    }
  }
  tile.ahead = ahead;
  finish(product, tile, sums);
}

template <Format kFormat, int kTokens>
static void multiply_tile(const Product& product, Tile& tile, int tokens) {
  if (tokens < kTokens) {
    if constexpr (kTokens > 1) multiply_tile<kFormat, kTokens - 1>(product, tile, tokens);
  } else if constexpr (is_quantized(kFormat)) {
    multiply_quantized<kFormat, kTokens>(product, tile);
  } else {
    multiply_floats<kFormat, kTokens>(product, tile);
  }
}

template <Format kFormat>
static void multiply_as(const Product& product, int number) {
  constexpr int kTokens = is_quantized(kFormat) ? kQuantizedTile : kFloatTile;
  const PackedMatrix& matrix = product.matrix;
  const int tiles = (product.tokens + kTokens - 1) / kTokens;
  const int visits = tiles * (kPanelRows / kTileRows) * (matrix.columns / kGroup);
  const std::byte* panel = matrix.data + number * matrix.panel_bytes;
  Tile tile{.panel = panel, .ahead = product.next};
  if (product.next != nullptr) tile.lines = (matrix.panel_bytes / kLineBytes + visits - 1) / visits;
  for (tile.row = number * kPanelRows; tile.row < (number + 1) * kPanelRows; tile.row += kTileRows) {
    tile.token = 0;
    for (int i = 0; i < tiles; ++i) {
      const int count = product.tokens / tiles + (i < product.tokens % tiles ? 1 : 0);
      multiply_tile<kFormat, kTokens>(product, tile, count);
      tile.token += count;
    }
  }
}

static void multiply(const Product& product, int panel) {
  switch (product.matrix.format) {
    case Format::kF32:
      return multiply_as<Format::kF32>(product, panel);
    case Format::kF16:
      return multiply_as<Format::kF16>(product, panel);
    case Format::kBf16:
      return multiply_as<Format::kBf16>(product, panel);
    case Format::kQ8:
      return multiply_as<Format::kQ8>(product, panel);
    case Format::kQ4:
      return multiply_as<Format::kQ4>(product, panel);
  }
}

}  // namespace millrace::engine::cpu
