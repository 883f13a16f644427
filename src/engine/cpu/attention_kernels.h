#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// Attention read straight from the pages, with a running softmax over windows of tokens.
namespace millrace::engine::cpu {

constexpr int kSpan = kLanes == 8 ? 2 : 4;  // Vectors of sums for each query; AVX2 has half the registers.
constexpr int kSpanTokens = kSpan * kLanes;
constexpr int kWindow = 256;

static constexpr int value_bytes(Format format) {
  return format == Format::kF32 ? 4 : format == Format::kF16 ? 2 : 1;
}

// Where the kQ8 scale of a token's group lies in either half of a page.
static inline int scale_offset(const PageLayout& layout, int group, int slot) {
  return layout.padded_size * kBlockTokens + (group * kBlockTokens + slot) * 2;
}

template <Format kFormat>
static inline Floats load_values(const std::byte* from) {
  if constexpr (kFormat == Format::kF32) return load(from);
  if constexpr (kFormat == Format::kF16) return load_halves(from);
  return load_bytes(from);
}

// Encodes a head into `out`; kQ8's scales go straight to their place in `half`.
template <Format kFormat>
static void encode(const PageLayout& layout, const float* in, std::byte* out, std::byte* half, int slot) {
  const auto vector_at = [&](int i) { return load_some(in + i, layout.head_size - i); };
  float inverse = 0;
  for (int i = 0; i < layout.padded_size; i += kLanes) {
    if constexpr (kFormat == Format::kF32) {
      put(out + i * 4, vector_at(i));
    } else if constexpr (kFormat == Format::kF16) {
      put(out + i * 2, to_halves(vector_at(i)));
    } else {
      if (i % kGroup == 0) {
        Floats largest{};
        for (int j = 0; j < kGroup; j += kLanes) largest = greater(largest, magnitude(vector_at(i + j)));
        const float scale = greatest_of(largest) / 127;
        inverse = scale > 1e-30F ? 1 / scale : 0;
        put<std::uint16_t>(half + scale_offset(layout, i / kGroup, slot), to_halves(splat(scale))[0]);
      }
      put(out + i, __builtin_convertvector(round_to_ints(vector_at(i) * inverse), Bytes));
    }
  }
}

template <Format kFormat>
static void store_as(const PageLayout& layout, std::byte* page, int slot, const float* key,
                     const float* value) {
  constexpr int kBytes = value_bytes(kFormat);
  std::byte encoded[kMaxHeadSize * kBytes];
  encode<kFormat>(layout, key, encoded, page, slot);
  const int size = layout.head_size;
  for (int i = 0; i < size; ++i)
    std::memcpy(page + (i * kBlockTokens + slot) * kBytes, encoded + i * kBytes, kBytes);
  std::byte* values = page + layout.half_bytes;
  encode<kFormat>(layout, value, values + slot * layout.padded_size * kBytes, values, slot);
}

static void store(const PageLayout& layout, std::byte* page, int slot, const float* key, const float* value) {
  if (layout.format == Format::kF32) return store_as<Format::kF32>(layout, page, slot, key, value);
  if (layout.format == Format::kF16) return store_as<Format::kF16>(layout, page, slot, key, value);
  store_as<Format::kQ8>(layout, page, slot, key, value);
}

namespace {

template <Format kFormat, int kQueries>
class Attender {
 public:
  explicit Attender(const Attention& work)
      : work_(work), layout_(work.layout), length_(work.length[kQueries - 1]) {}

  void run() {
    for (int q = 0; q < kQueries; ++q) {
      top_[q] = -kInfinity;
      total_[q] = 0;
      for (int i = 0; i < layout_.padded_size; i += kLanes) put(&sums_[q][i], Floats{});
    }
    for (int start = 0; start < length_; start += kWindow) {
      const int count = lesser(kWindow, length_ - start);
      for (int i = 0; i < count; i += kSpanTokens) score(start, i);
      for (int q = 0; q < kQueries; ++q) soften(q, work_.length[q] - start, count);
      int i = 0;
      for (; i + kSpanTokens <= layout_.padded_size; i += kSpanTokens) accumulate<kSpan>(start, count, i);
      for (; i < layout_.padded_size; i += kLanes) accumulate<1>(start, count, i);
    }
    for (int q = 0; q < kQueries; ++q) {
      for (int i = 0; i < layout_.head_size; i += kLanes) {
        put_some(work_.out[q] + i, load(&sums_[q][i]) * (1 / total_[q]), layout_.head_size - i);
      }
    }
  }

 private:
  static constexpr int kBytes = value_bytes(kFormat);

  // Past the end it is the last page, whose scores are then ignored.
  [[nodiscard]] const std::byte* page_of(const Pages& pages, int token) const {
    return pages.first + pages.blocks[lesser(token, pages.tokens - 1) / kBlockTokens] * work_.block_bytes;
  }

  void score(int start, int offset) {
    const std::byte* pages[kSpan];
    const std::byte* keys[kSpan];
    for (int v = 0; v < kSpan; ++v) {
      pages[v] = page_of(work_.pages, start + offset + v * kLanes);
      keys[v] = pages[v] + v * kLanes % kBlockTokens * kBytes;
    }
    Floats sums[kQueries][kSpan] = {};
    const int size = layout_.head_size;
    const std::size_t half_bytes = layout_.half_bytes;
    for (int i = 0; i < size; ++i) {
      Floats key[kSpan];
#pragma GCC unroll 4
      for (int v = 0; v < kSpan; ++v) {
        const std::byte* place = keys[v] + i * kBlockTokens * kBytes;
        if (v * kLanes % kBlockTokens == 0) __builtin_prefetch(place + half_bytes);
        key[v] = load_values<kFormat>(place);
        if constexpr (kFormat == Format::kQ8) {
          key[v] *= load_halves(pages[v] + scale_offset(layout_, i / kGroup, v * kLanes % kBlockTokens));
        }
      }
#pragma GCC unroll 6
      for (int q = 0; q < kQueries; ++q) {
        const Floats query = splat(work_.query[q][i]);
#pragma GCC unroll 4
        for (int v = 0; v < kSpan; ++v) sums[q][v] = fused(query, key[v], sums[q][v]);
      }
    }
#pragma GCC unroll 6
    for (int q = 0; q < kQueries; ++q) {
#pragma GCC unroll 4
      for (int v = 0; v < kSpan; ++v) put(&scores_[q][offset + v * kLanes], sums[q][v]);
    }
  }

  // Turns a query's scores into weights, of which the first `visible` count, and rescales what it has so far.
  void soften(int q, int visible, int count) {
    float* scores = scores_[q];
    const int end = (count + kLanes - 1) / kLanes * kLanes;
    for (int i = visible < 0 ? 0 : visible; i < end; ++i) scores[i] = -kInfinity;
    Floats tops = splat(top_[q]);
    for (int i = 0; i < end; i += kLanes) tops = greater(tops, load(scores + i));
    const float top = greatest_of(tops);
    Floats total{};
    for (int i = 0; i < end; i += kLanes) {
      const Floats weights = exponential(load(scores + i) - top);
      put(scores + i, weights);
      total += weights;
    }
    if (total_[q] > 0) {
      const Floats shrink = exponential(splat(top_[q] - top));
      for (int i = 0; i < layout_.padded_size; i += kLanes) put(&sums_[q][i], load(&sums_[q][i]) * shrink);
      total_[q] *= shrink[0];
    }
    total_[q] += sum_of(total);
    top_[q] = top;
  }

  // Adds the window's weighted values, in kVectors vectors of dimensions from `first`.
  template <int kVectors>
  void accumulate(int start, int count, int first) {
    Floats sums[kQueries][kVectors];
#pragma GCC unroll 6
    for (int q = 0; q < kQueries; ++q) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[q][v] = load(&sums_[q][first + v * kLanes]);
    }
    const int row_bytes = layout_.padded_size * kBytes;
    for (int block = 0; block < count; block += kBlockTokens) {
      const std::byte* page = page_of(work_.pages, start + block);
      const std::byte* values = page + layout_.half_bytes;
      // The keys that come next: the next window's, or else the next call's.
      const int later = start + block + kWindow;
      const std::byte* coming = later < length_ ? page_of(work_.pages, later) : page_of(work_.next, block);
      const int tokens = lesser(kBlockTokens, count - block);
      for (int slot = 0; slot < tokens; ++slot) {
        Floats value[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const int offset = slot * row_bytes + (first + v * kLanes) * kBytes;
          if (v * kLanes * kBytes % kLineBytes == 0) __builtin_prefetch(coming + offset);
          value[v] = load_values<kFormat>(values + offset);
          if constexpr (kFormat == Format::kQ8) {
            const auto scale =
                load<std::uint16_t>(values + scale_offset(layout_, (first + v * kLanes) / kGroup, slot));
            const Shorts scales = scale + Shorts{};
            value[v] *= load_halves(&scales);
          }
        }
#pragma GCC unroll 6
        for (int q = 0; q < kQueries; ++q) {
          const Floats weight = splat(scores_[q][block + slot]);
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) sums[q][v] = fused(weight, value[v], sums[q][v]);
        }
      }
    }
#pragma GCC unroll 6
    for (int q = 0; q < kQueries; ++q) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) put(&sums_[q][first + v * kLanes], sums[q][v]);
    }
  }

  const Attention& work_;
  const PageLayout layout_;
  const int length_;
  float top_[kQueries];
  float total_[kQueries];
  alignas(kLineBytes) float scores_[kQueries][kWindow];
  alignas(kLineBytes) float sums_[kQueries][kMaxHeadSize];
};

}  // namespace

template <Format kFormat, int kQueries = kMaxQueries>
static void attend_as(const Attention& work) {
  if (work.queries == kQueries) return Attender<kFormat, kQueries>(work).run();
  if constexpr (kQueries > 1) attend_as<kFormat, kQueries - 1>(work);
}

static void attend(const Attention& work) {
  if (work.layout.format == Format::kF32) return attend_as<Format::kF32>(work);
  if (work.layout.format == Format::kF16) return attend_as<Format::kF16>(work);
  attend_as<Format::kQ8>(work);
}

}  // namespace millrace::engine::cpu
