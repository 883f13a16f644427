#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// Attention over a sequence's own cells, with a running softmax over windows of tokens. Windows begin at
// fixed positions, so a query's result does not depend on the others. Keys are turned so that a vector holds
// one dimension of many tokens, and then no sum crosses lanes.
namespace millrace::engine::cpu {

constexpr int kTileQueries = 6;
constexpr int kFewQueries = 4;  // A tile of no more is probably a decode, which waits for memory.

// Vectors of sums for each query of a tile: enough to hide an addition's delay, in the registers that there
// are.
static constexpr int span_for(int queries) {
  return lesser(kWindow / kLanes, queries == 1 ? 8 : queries == 2 || kLanes != 8 ? 4 : 2);
}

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

// The end of a row that fills no vector.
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
        key_size_(work.past.keys.size),
        value_size_(work.past.values.size),
        padded_(whole_groups(value_size_)),
        keys_(work.scratch),
        values_(keys_ + kWindow * whole_groups(key_size_)),
        sums_(values_ + kWindow * padded_) {}

  void run() {
    const Query* query = work_.query;
    const int all_queries = work_.past.heads * work_.queries;
    for (int q = 0; q < all_queries; ++q) {
      top_[q] = query[q].sink != nullptr ? *query[q].sink : -1e30F;
      total_[q] = query[q].sink != nullptr ? 1 : 0;
      for (int i = 0; i < padded_; i += kLanes) put(sums_ + q * padded_ + i, Floats{});
    }
    const int end = query[work_.queries - 1].end;
    coming_ = {&work_.past, work_.past.cells.first + kWindow};
    settle_coming();
    for (int start = query[0].begin / kWindow * kWindow; start < end; start += kWindow) {
      for (int head = 0; head < work_.past.heads; ++head)
        attend_window(head, start, lesser(kWindow, end - start));
    }
    for (int q = 0; q < all_queries; ++q) {
      for (int i = 0; i < value_size_; i += kLanes)
        put_some(query[q].out + i, load(sums_ + q * padded_ + i) * (1 / total_[q]), value_size_ - i);
    }
  }

 private:
  // The next head's key and value to prefetch.
  struct Coming {
    const Past* past;  // Null once there are no more.
    int position;
    int head = 0;
    const std::byte* key = nullptr;
    const std::byte* value = nullptr;
  };

  // Outside the sequence it is the nearest cell, whose score is then ignored.
  static std::size_t cell_of(const Cells& cells, int position) {
    return cells.numbers[larger(0, lesser(position, cells.end - 1) - cells.first)];
  }

  static const std::byte* row_of(const CacheRows& rows, std::size_t cell, int head) {
    return rows.first + cell * rows.cell_bytes + head * rows.head_bytes;
  }

  static void prefetch_row(const std::byte* row, int size) {
    for (int offset = 0; offset < row_bytes(kFormat, size); offset += kLineBytes)
      __builtin_prefetch(row + offset);
  }

  void settle_coming() {
    if (coming_.position >= coming_.past->cells.end && coming_.past == &work_.past)
      coming_ = {&work_.next, work_.next.cells.first};
    const Past& past = *coming_.past;
    if (coming_.position >= past.cells.end) {
      coming_.past = nullptr;
      return;
    }
    const std::size_t cell = cell_of(past.cells, coming_.position);
    coming_.key = row_of(past.keys, cell, 0);
    coming_.value = row_of(past.values, cell, 0);
  }

  // Prefetching runs a window ahead, cell by cell as they lie in memory. It is spread over all the
  // arithmetic, since in bursts many of the rows were still missing when they were read.
  void prefetch_head() {
    if (coming_.past == nullptr) return;
    prefetch_row(coming_.key, key_size_);
    prefetch_row(coming_.value, value_size_);
    coming_.key += work_.past.keys.head_bytes;
    coming_.value += work_.past.values.head_bytes;
    if (++coming_.head < coming_.past->heads) return;
    coming_.head = 0;
    ++coming_.position;
    settle_coming();
  }

  // Keeps pace with the work done, in values: a key's count twice when it is turned and once when it is
  // scored.
  void prefetch_for(int values) {
    const int each = 3 * key_size_ + value_size_;
    for (worked_ += values; worked_ >= each; worked_ -= each) prefetch_head();
  }

  void attend_window(int head, int start, int count) {
    const int tiles = (work_.queries + kTileQueries - 1) / kTileQueries;
    // Converting the values once pays only if several tiles read them.
    const bool converted = tiles > 1 || value_size_ != padded_;
    read_keys(head, start, count);
    if (converted) convert_values(count);
    for (int tile = 0, first = 0; tile < tiles; ++tile) {
      const int queries = work_.queries * (tile + 1) / tiles - first;
      const int seen = lesser(count, work_.query[first + queries - 1].end - start);
      if (seen > 0 && work_.query[first].begin < start + count)
        attend_tile(head * work_.queries + first, queries, start, seen, converted);
      first += queries;
    }
  }

  void read_keys(int head, int start, int count) {
    for (int token = 0; token < count; token += kLanes) {
      const std::byte* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const std::size_t cell = cell_of(work_.past.cells, start + token + i);
        rows[i] = row_of(work_.past.keys, cell, head);
        value_rows_[token + i] = row_of(work_.past.values, cell, head);
      }
      int first = 0;
      for (; first + kLanes <= key_size_; first += kLanes) {
        prefetch_for((work_.queries <= kFewQueries ? 2 : 4) * kLanes * kLanes);
        turn(first, token, [&](int i) { return load_values<kFormat>(rows[i], first); });
      }
      if (first < key_size_)
        turn(first, token, [&](int i) { return load_last_values<kFormat>(rows[i], first, key_size_); });
    }
  }

  template <typename Load>
  void turn(int dimension, int token, const Load& load_row) {
    Floats square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = load_row(i);
    transpose(square);
    float* to = keys_ + dimension * kWindow + token;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) put(to + i * kWindow, square[i]);
  }

  void convert_values(int count) {
    const int size = value_size_;
    for (int token = 0; token < count; ++token) {
      for (int i = 0; i < padded_; i += kLanes) {
        put(values_ + token * padded_ + i, i + kLanes <= size ? load_values<kFormat>(value_rows_[token], i)
                                           : i < size ? load_last_values<kFormat>(value_rows_[token], i, size)
                                                      : Floats{});
      }
    }
  }

  template <int kQueries = kTileQueries>
  void attend_tile(int first, int queries, int start, int count, bool converted) {
    if (queries < kQueries) {
      if constexpr (kQueries > 1) attend_tile<kQueries - 1>(first, queries, start, count, converted);
      return;
    }
    constexpr int kSpan = span_for(kQueries);
    for (int token = 0; token < count; token += kSpan * kLanes) score<kQueries, kSpan>(first, token);
    for (int q = 0; q < kQueries; ++q) soften(first + q, scores_[q], start, count);
    const auto all_dimensions = [&](const auto& value) {
      int i = 0;
      for (; i + kSpan * kLanes <= padded_; i += kSpan * kLanes)
        accumulate<kQueries, kSpan>(first, count, i, value);
      for (; i < padded_; i += 2 * kLanes) accumulate<kQueries, 2>(first, count, i, value);
    };
    if (converted) {
      all_dimensions(
          [rows = values_, stride = padded_](int token, int i) { return load(rows + token * stride + i); });
    } else {
      all_dimensions([this](int token, int i) { return load_values<kFormat>(value_rows_[token], i); });
    }
  }

  template <int kQueries, int kSpan>
  void score(int first, int token) {
    Floats sums[kQueries][kSpan] = {};
    const Query* query = work_.query + first;
    const float* keys = keys_ + token;
    for (int i = 0; i < key_size_; ++i, keys += kWindow) {
      if (kQueries <= kFewQueries && i % kLanes == 0) prefetch_for(kSpan * kLanes * kLanes);
#pragma GCC unroll 6
      for (int q = 0; q < kQueries; ++q) {
        const Floats factor = splat(query[q].values[i]);
#pragma GCC unroll 8
        for (int v = 0; v < kSpan; ++v) sums[q][v] = fused(factor, load(keys + v * kLanes), sums[q][v]);
      }
    }
#pragma GCC unroll 6
    for (int q = 0; q < kQueries; ++q) {
#pragma GCC unroll 8
      for (int v = 0; v < kSpan; ++v) put(&scores_[q][token + v * kLanes], sums[q][v] * work_.scale);
    }
  }

  // Turns a query's scores into weights, and rescales what it has so far.
  void soften(int q, float* scores, int start, int count) {
    const int padded_count = (count + kLanes - 1) / kLanes * kLanes;
    for (int i = 0; work_.cap != 0 && i < padded_count; i += kLanes)
      put(scores + i, work_.cap * (1.0F - 2.0F / (exponential(load(scores + i) * (2 / work_.cap)) + 1.0F)));
    Ints position{};
    for (int i = 0; i < kLanes; ++i) position[i] = i;
    position += start;
    Floats tops = splat(top_[q]);
    for (int i = 0; i < padded_count; i += kLanes, position += kLanes) {
      Floats seen = position >= work_.query[q].begin ? load(scores + i) : splat(-kInfinity);
      seen = position < work_.query[q].end ? seen : splat(-kInfinity);
      put(scores + i, seen);
      tops = greater(tops, seen);
    }
    const float top = greatest_of(tops);
    Floats total{};
    for (int i = 0; i < padded_count; i += kLanes) {
      const Floats weights = exponential(load(scores + i) - top);
      put(scores + i, weights);
      total += weights;
    }
    if (top > top_[q] && total_[q] > 0) {
      const Floats shrink = exponential(splat(top_[q] - top));
      for (int i = q * padded_; i < (q + 1) * padded_; i += kLanes) put(sums_ + i, load(sums_ + i) * shrink);
      total_[q] *= shrink[0];
    }
    total_[q] += sum_of(total);
    top_[q] = top;
  }

  // Adds the window's weighted values, in kVectors vectors from `dimension` on.
  template <int kQueries, int kVectors, typename Load>
  void accumulate(int first, int count, int dimension, const Load& load_value) {
    float* kept = sums_ + first * padded_ + dimension;
    Floats sums[kQueries][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kQueries * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = load(kept + i / kVectors * padded_ + i % kVectors * kLanes);
    for (int token = 0; token < count; ++token) {
      if (kQueries <= kFewQueries && token % kLanes == 0) prefetch_for(kVectors * kLanes * kLanes);
      Floats value[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) value[v] = load_value(token, dimension + v * kLanes);
#pragma GCC unroll 6
      for (int q = 0; q < kQueries; ++q) {
        const Floats weight = splat(scores_[q][token]);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[q][v] = fused(weight, value[v], sums[q][v]);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kQueries * kVectors; ++i)
      put(kept + i / kVectors * padded_ + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }

  const Attention& work_;
  const int key_size_;
  const int value_size_;
  const int padded_;     // The same, in whole groups.
  float* const keys_;    // [dimension][token]
  float* const values_;  // [token][dimension]
  float* const sums_;    // [query][dimension]
  Coming coming_{};
  int worked_ = 0;
  const std::byte* value_rows_[kWindow];
  float top_[kMaxQueries];
  float total_[kMaxQueries];
  alignas(kLineBytes) float scores_[kTileQueries][kWindow];
};

}  // namespace

static void attend(const Attention& work) {
  if (work.format == Format::kF32) return Attender<Format::kF32>(work).run();
  if (work.format == Format::kF16) return Attender<Format::kF16>(work).run();
  Attender<Format::kQ8_0>(work).run();
}

}  // namespace millrace::engine::cpu
