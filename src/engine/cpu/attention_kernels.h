#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// Attention over a sequence's own cells, with a running softmax over windows of tokens. Windows begin at
// fixed positions, so a query's result does not depend on the others. A window's keys, and then its values,
// are read a few cells at a time with all their heads, as they lie in memory.
namespace millrace::engine::cpu {

constexpr int kTileQueries = kLanes == 8 ? 3 : 4;
constexpr int kTileKeys = 4;
constexpr int kValueVectors = lesser(4, kGroup / kLanes);

static constexpr int row_bytes(Format format, int values) {
  return format == Format::kF32   ? 4 * values
         : format == Format::kF16 ? 2 * values
                                  : values / kGroup * (kGroup + 2);
}

template <Format kFormat>
static inline Floats load_values(const std::byte* row, int first) {
  const std::byte* from = row + row_bytes(kFormat, first);
  if constexpr (kFormat == Format::kF32) return load(from);
  if constexpr (kFormat == Format::kF16) return load_halves(from);
  const Shorts scales = load<std::uint16_t>(from) + Shorts{};
  return load_bytes(from + 2 + first % kGroup) * load_halves(&scales);
}

// Loads the last values of a row, which do not fill a vector, and pads them with zeros.
template <Format kFormat>
__attribute__((noinline)) static Floats load_last_values(const std::byte* row, int first, int size) {
  std::byte padded[kLanes * 4] = {};
  std::memcpy(padded, row + row_bytes(kFormat, first), row_bytes(kFormat, size - first));
  return load_values<kFormat>(padded, 0);
}

namespace {

template <Format kFormat>
class Attender {
 public:
  explicit Attender(const Attention& work)
      : work_(work),
        key_size_(whole_groups(work.past.keys.size)),
        value_size_(whole_groups(work.past.values.size)),
        converts_(work.queries > kTileQueries || key_size_ != work.past.keys.size ||
                  value_size_ != work.past.values.size),
        // With many queries, a step takes as many converted cells as the L1 cache holds.
        step_(work.queries <= 16 ? 8
              : key_size_ <= 128 ? 32
                                 : 16),
        queries_(work.scratch),
        sums_(queries_ + kMaxQueries * key_size_),
        converted_(sums_ + kMaxQueries * value_size_) {}

  void run() {
    const Query* query = work_.query;
    const int all_queries = work_.past.heads * work_.queries;
    for (int q = 0; q < all_queries; ++q) {
      top_[q] = query[q].sink != nullptr ? *query[q].sink : -1e30F;
      total_[q] = query[q].sink != nullptr ? 1 : 0;
      for (int i = 0; i < key_size_; i += kLanes)
        put(queries_ + q * key_size_ + i,
            load_some(query[q].values + i, work_.past.keys.size - i) * work_.scale);
      for (int i = 0; i < value_size_; i += kLanes) put(sums_ + q * value_size_ + i, Floats{});
    }
    const int end = query[work_.queries - 1].end;
    for (start_ = query[0].begin / kWindow * kWindow; start_ < end; start_ += kWindow) {
      count_ = (lesser(kWindow, end - start_) + kTileKeys - 1) / kTileKeys * kTileKeys;
      list_rows(start_ + kWindow >= end);
      pass<true>(work_.past.keys, 0);
      for (int q = 0; q < all_queries; ++q) soften(q);
      pass<false>(work_.past.values, count_);
    }
    const int size = work_.past.values.size;
    for (int q = 0; q < all_queries; ++q) {
      for (int i = 0; i < size; i += kLanes)
        put_some(query[q].out + i, load(sums_ + q * value_size_ + i) * (1 / total_[q]), size - i);
    }
  }

 private:
  // The cache row for `position`. A position outside the sequence gets the nearest cell, whose score is then
  // ignored.
  static const std::byte* row_of(const CacheRows& rows, const Cells& cells, int position) {
    return rows.first +
           cells.numbers[larger(0, lesser(position, cells.end - 1) - cells.first)] * rows.cell_bytes;
  }

  void list_rows(bool last) {
    const CachedKv& past = work_.past;
    for (int i = 0; i < count_; ++i) {
      rows_[i] = row_of(past.keys, past.cells, start_ + i);
      rows_[count_ + i] = row_of(past.values, past.cells, start_ + i);
    }
    const CachedKv& later = last && work_.next.heads > 0 ? work_.next : past;
    const int position = last ? later.cells.first : start_ + kWindow;
    for (int i = 0; i < step_; ++i) rows_[2 * count_ + i] = row_of(later.keys, later.cells, position + i);
  }

  // Makes one pass over the window's keys or its values, which begin at rows_[first_row].
  template <bool kKeys>
  void pass(const CacheRows& cache, int first_row) {
    const int size = kKeys ? key_size_ : value_size_;
    for (int token = 0; token < count_; token += step_) {
      const int tokens = lesser(step_, count_ - token);
      const std::byte* const* rows = rows_ + first_row + token;
      for (int head = 0; head < work_.past.heads; ++head) {
        const std::size_t offset = head * cache.head_bytes;
        const auto tiles = [&](const auto& load_row) {
          for_each_tile<kTileQueries>(work_.queries, [&]<int kQueries>(int first) {
            if (work_.query[first].begin >= start_ + token + tokens ||
                work_.query[first + kQueries - 1].end <= start_ + token)
              return;
            if constexpr (kKeys) {
              score<kQueries>(head * work_.queries + first, token, tokens, load_row);
            } else {
              accumulate<kQueries>(head * work_.queries + first, token, tokens, load_row);
            }
          });
        };
        for (int t = 0; t < tokens; ++t) {
          for (int at = 0; at < row_bytes(kFormat, size); at += kLineBytes)
            __builtin_prefetch(rows[t + step_] + offset + at);
          if (converts_) convert(rows[t] + offset, cache.size, converted_ + t * size);
        }
        if (converts_) {
          tiles([from = converted_, size](int t, int i) { return load(from + t * size + i); });
        } else {
          tiles([rows, offset](int t, int i) { return load_values<kFormat>(rows[t] + offset, i); });
        }
      }
    }
  }

  static void convert(const std::byte* row, int size, float* to) {
    int i = 0;
    for (; i + kGroup <= size; i += kGroup) {
      Floats group[kGroup / kLanes];
      for (int v = 0; v < kGroup / kLanes; ++v)
        group[v] = load_values<kFormat>(row + row_bytes(kFormat, i), v * kLanes);
      for (int v = 0; v < kGroup / kLanes; ++v) put(to + i + v * kLanes, group[v]);
    }
    for (; i < whole_groups(size); i += kLanes)
      put(to + i, i < size ? load_last_values<kFormat>(row, i, lesser(size, i + kLanes)) : Floats{});
  }

  template <int kQueries, typename Load>
  __attribute__((noinline)) void score(int first, int token, int tokens, const Load load_key) {
    const int size = key_size_;
    const float* queries = queries_ + first * size;
    for (int t = 0; t < tokens; t += kTileKeys) {
      Floats sums[kQueries][kTileKeys] = {};
      int i = 0;
      do {
        Floats query[kQueries];
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) query[q] = load(queries + q * size + i);
#pragma GCC unroll 4
        for (int k = 0; k < kTileKeys; ++k) {
          const Floats key = in_register(load_key(t + k, i));
#pragma GCC unroll 4
          for (int q = 0; q < kQueries; ++q) sums[q][k] = fused(query[q], key, sums[q][k]);
        }
      } while ((i += kLanes) < size);
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) put(&scores_[first + q][token + t], sums_of(sums[q]));
    }
  }

  // Turns a query's scores into softmax weights, and rescales the query's running sums to the new maximum.
  void soften(int q) {
    float* scores = scores_[q];
    const int count = count_;
    const int begin = work_.query[q].begin - start_;
    const int end = work_.query[q].end - start_;
    for (int i = 0; work_.cap != 0 && i < count; i += kLanes)
      put(scores + i, work_.cap * (1.0F - 2.0F / (exponential(load(scores + i) * (2 / work_.cap)) + 1.0F)));
    for (int i = 0; i < lesser(begin, kWindow); ++i) scores[i] = -kInfinity;
    for (int i = larger(end, 0); i < kWindow; ++i) scores[i] = -kInfinity;
    Floats tops = splat(top_[q]);
    for (int i = 0; i < count; i += kLanes) tops = greater(tops, load(scores + i));
    const float top = greatest_of(tops);
    Floats total{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats weights = exponential(load(scores + i) - top);
      put(scores + i, weights);
      total += weights;
    }
    if (top > top_[q] && total_[q] > 0) {
      const Floats shrink = exponential(splat(top_[q] - top));
      for (int i = q * value_size_; i < (q + 1) * value_size_; i += kLanes)
        put(sums_ + i, load(sums_ + i) * shrink);
      total_[q] *= shrink[0];
    }
    total_[q] += sum_of(total);
    top_[q] = top;
  }

  template <int kQueries, typename Load>
  __attribute__((noinline)) void accumulate(int first, int token, int tokens, const Load load_value) {
    const int size = value_size_;
    for (int i = 0; i < size; i += kValueVectors * kLanes) {
      float* kept = sums_ + first * size + i;
      Floats sums[kQueries][kValueVectors];
#pragma GCC unroll 16
      for (int j = 0; j < kQueries * kValueVectors; ++j)
        sums[j / kValueVectors][j % kValueVectors] =
            load(kept + j / kValueVectors * size + j % kValueVectors * kLanes);
      int t = 0;
      do {
        Floats weight[kQueries];
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) weight[q] = splat(scores_[first + q][token + t]);
#pragma GCC unroll 4
        for (int v = 0; v < kValueVectors; ++v) {
          const Floats value = in_register(load_value(t, i + v * kLanes));
#pragma GCC unroll 4
          for (int q = 0; q < kQueries; ++q) sums[q][v] = fused(weight[q], value, sums[q][v]);
        }
      } while (++t < tokens);
#pragma GCC unroll 16
      for (int j = 0; j < kQueries * kValueVectors; ++j)
        put(kept + j / kValueVectors * size + j % kValueVectors * kLanes,
            sums[j / kValueVectors][j % kValueVectors]);
    }
  }

  const Attention& work_;
  const int key_size_;  // Both sizes are rounded up to a multiple of kGroup.
  const int value_size_;
  // Whether rows are first converted to floats, which pays only if several tiles read them.
  const bool converts_;
  const int step_;          // How many cells are processed at a time.
  float* const queries_;    // [query][dimension]
  float* const sums_;       // [query][dimension]
  float* const converted_;  // [cell][dimension]
  int start_ = 0;           // The position at which the current window starts.
  int count_ = 0;           // The current window's length in tokens, rounded up to whole tiles.
  // In the order of reading: the window's keys, its values, and the keys that come next.
  const std::byte* rows_[3 * kWindow];
  float top_[kMaxQueries];
  float total_[kMaxQueries];
  alignas(kLineBytes) float scores_[kMaxQueries][kWindow];
};

}  // namespace

static void attend(const Attention& work) {
  if (work.format == Format::kF32) return Attender<Format::kF32>(work).run();
  if (work.format == Format::kF16) return Attender<Format::kF16>(work).run();
  Attender<Format::kQ8_0>(work).run();
}

}  // namespace millrace::engine::cpu
