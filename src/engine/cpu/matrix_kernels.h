#pragma once

#include "engine/cpu/codebook_types.h"

// Matmuls with packed matrices. A vector's lanes are rows of the matrix, so no sum crosses lanes, and a tile
// of tokens shares each load of weights. A panel is read once, a block of columns at a time. For more than
// two tokens the block is first unpacked to bytes in the L1 cache. Meanwhile the next block is prefetched, at
// an even pace, so that memory and arithmetic overlap.
namespace millrace::engine::cpu {
namespace {

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
constexpr int kTileTokens = kLanes == 16 ? 6 : 4;
// A tile's running sums stay in registers if there are enough. Storing them stalls a Zen 5.
constexpr bool kHoldsSums = kLanes == 16;
// Bytes by which prefetching leads the next block. A Zen 5's single run of memory needs more in flight.
constexpr int kLead = kLanes == 16 ? 3072 : 0;
constexpr int kFloatTileTokens = kLanes == 16 ? 12 : 6;
constexpr int kGroupSteps = kGroup / 4;

constexpr int kStrips = kPanelRows / kStripRows;

// The same columns of each of a panel's strips.
struct Strips {
  const std::byte* first;
  std::size_t run_bytes;

  [[nodiscard]] Rows rows(int vector, const std::uint32_t* codebook = nullptr) const {
    return {first + vector * kLanes / kStripRows * run_bytes, vector * kLanes % kStripRows, codebook};
  }
};

// Prefetches a block a little at each visit(). It fetches into the L1 cache, since asking for L2 is slower on
// a busy bus.
class Prefetcher {
 public:
  Prefetcher(Strips strips, int bytes, int visits)
      : next_(strips), goal_(strips.first), pace_(goal_ != nullptr ? (bytes + visits - 1) / visits : 0) {}

  void visit() {
#pragma GCC unroll 1
    for (goal_ += pace_; next_.first < goal_; next_.first += kLineBytes) {
      for (int strip = 0; strip < kStrips; ++strip)
        __builtin_prefetch(next_.first + kLead + strip * next_.run_bytes);
    }
  }

 private:
  Strips next_;
  const std::byte* goal_;
  int pace_;
};

inline void prefetch_place(const Placing& placing, int token) {
  const std::size_t row = placing.places[token] * placing.row_values;
  for (int i = 0; i < kPanelRows; i += kLineBytes / 4) {
    __builtin_prefetch(placing.out + row + i);
    if (placing.residual != nullptr) __builtin_prefetch(placing.residual + row + i);
  }
}

// Accumulates one block's dot products for kTokens tokens and kVectors vectors of rows.
template <Scheme kScheme, int kVectors, int kTokens>
class Tile {
 public:
  __attribute__((always_inline)) Tile(const Scales* scales, const RoundedBlock* blocks, const int* tokens,
                                      float* sums, Ints* totals)
      : scales_(scales), sums_(sums), totals_(totals) {
    for (int t = 0; t < kTokens; ++t) in_[t] = blocks + tokens[t];
    if (kWhole) each([&](int t, int v) { total(t, v) = Ints{}; });
    if (!kWhole && kHoldsSums) each([&](int t, int v) { total(t, v) = load<Ints>(place(t, v)); });
  }

  // Adds group `g` to the dot products. weights(step, vector) gives four columns of weights as bytes.
  template <typename Weights>
  __attribute__((always_inline)) void add_group(int g, const Weights& weights) {
    constexpr int kSteps = kGroupSteps / kScheme.runs;
#pragma GCC unroll 2
    for (int part = 0; part < kScheme.runs; ++part) {
      const int run = g * kScheme.runs + part;
      Ints dots[kTokens][kVectors];
      each([&](int t, int v) { dots[t][v] = (kScheme.minimums > 0 ? 0 : in_[t]->starts[run]) + Ints{}; });
#pragma GCC unroll 8
      for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        Words bytes[kVectors];
        each([&](int t, int v) {
          if (t == 0) bytes[v] = weights(step, v);
          const Ints four = load<std::int32_t>(in_[t]->values + g * kGroup + step * 4) + Ints{};
          dots[t][v] = add_products<kWide>(dots[t][v], bytes[v], four);
        });
      }
      // The scales are read before the first store, after which the compiler would read them again.
      Words scale[kVectors];
      Floats input_scale[kTokens];
      for (int v = 0; v < kVectors; ++v) scale[v] = scales_[v].runs[run];
      each([&](int t, int v) {
        if constexpr (kWhole) {
          total(t, v) += scaled_sum(dots[t][v], Ints(scale[v]));
        } else {
          if (v == 0) input_scale[t] = splat(in_[t]->scales[g]);
          void* sum = kHoldsSums ? static_cast<void*>(&total(t, v)) : place(t, v);
          put(sum,
              fused(to_floats(whole_sum<kWide>(dots[t][v])), Floats(scale[v]) * input_scale[t], load(sum)));
        }
#if defined(__FMA__) && defined(__AVX512F__)
        // Stops the compiler from regrouping the sums and running out of registers.
        asm volatile("" : "+v"(total(t, v)));
#endif
      });
      // Without kHoldsSums, this barrier keeps the totals in memory, so that the compiler does not shuffle
      // them among registers.
      if (!kHoldsSums) asm volatile("" ::: "memory");
    }
  }

  __attribute__((always_inline)) void finish() {
    if (!kWhole && kHoldsSums) each([&](int t, int v) { put(place(t, v), total(t, v)); });
    if constexpr (!kWhole) return;
    Ints below[kTokens][kVectors] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kScheme.minimums / 2; ++i) {
      each([&](int t, int v) {
        const std::int16_t* inputs = kScheme.minimums == 8 ? in_[t]->group_sums : in_[t]->half_sums;
        below[t][v] =
            add_pairs(below[t][v], scales_[v].minimums[i], load<std::int32_t>(inputs + 2 * i) + Ints{});
#if defined(__FMA__)
        // Stops the compiler from regrouping the sums and running out of registers.
        asm volatile("" : "+v"(below[t][v]));
#endif
      });
    }
    Floats block[kVectors];
    Floats minimum[kVectors];
    Floats input_scale[kTokens];
    each([&](int t, int v) {
      if (t == 0) block[v] = scales_[v].block;
      if (t == 0 && kScheme.minimums > 0) minimum[v] = scales_[v].minimum;
      if (v == 0) input_scale[t] = splat(in_[t]->scales[0]);
      Floats sum = to_floats(total(t, v)) * block[v];
      if constexpr (kScheme.minimums > 0) sum = fused(-to_floats(below[t][v]), minimum[v], sum);
      put(place(t, v), fused(sum, input_scale[t], load(place(t, v))));
    });
  }

 private:
  static constexpr bool kWhole = kScheme.rounding == Rounding::kBlocks;  // A block is summed in integers.
  static constexpr bool kWide = !kWhole && kScheme.rounding != Rounding::kNarrow;

  // The longer side goes outermost, so that the registers need only hold the other's operands.
  template <typename Work>
  __attribute__((always_inline)) static void each(const Work& work) {
#pragma GCC unroll 16
    for (int i = 0; i < kTokens * kVectors; ++i)
      kTokens < kVectors ? work(i % kTokens, i / kTokens) : work(i / kVectors, i % kVectors);
  }

  [[nodiscard]] float* place(int t, int v) const { return sums_ + t * kPanelRows + v * kLanes; }

  [[nodiscard]] Ints& total(int t, int v) { return kHoldsSums ? held_[t][v] : totals_[t * kVectors + v]; }

  const Scales* scales_;
  const RoundedBlock* in_[kTokens];
  float* sums_;
  Ints* totals_;
  Ints held_[kTokens][kVectors];
};

// One block of a panel, with its weights unpacked to bytes so that several tiles can reuse them.
struct Unpacked {
  Words weights[kPanelVectors / kTileVectors][kBlock / 4][kTileVectors];
  Scales scales[kPanelVectors];
  Ints totals[kTileTokens * kTileVectors];
  int groups;
};

template <Scheme kScheme, int kTokens>
__attribute__((noinline, flatten)) void multiply_tile(Unpacked& block, const RoundedBlock* inputs,
                                                      const int* tokens, float* sums, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  for (int first = 0; first < kPanelVectors; first += kTileVectors) {
    Tile<kScheme, kTileVectors, kTokens> tile(block.scales + first, inputs, tokens, sums + first * kLanes,
                                              block.totals);
    const auto* weights = block.weights[first / kTileVectors];
#pragma GCC unroll 1
    for (int g = 0; g < block.groups; ++g, weights += kGroupSteps) {
      prefetcher.visit();
      tile.add_group(g, [&](int step, int v) { return weights[step][v]; });
    }
    tile.finish();
  }
  shared = prefetcher;
}

template <Format kFormat>
class QuantizedPanel {
 public:
  static void multiply(const Matmul& product) {
    const int all_groups = product.matrix.columns / kGroup;
    const auto* inputs = static_cast<const RoundedBlock*>(product.input);
    Strips block{product.panel, product.matrix.run_bytes};
    for (int done = 0; done < all_groups; done += 8, block.first += kBytes, inputs += product.input_tokens) {
      const int groups = Read::kScheme.rounding == Rounding::kBlocks ? 8 : lesser(8, all_groups - done);
      const Strips next = done + 8 < all_groups ? Strips{block.first + kBytes, block.run_bytes}
                                                : Strips{product.next, product.next_run_bytes};
      if constexpr (!has_codebook(kFormat)) {
        if (product.count <= 2) {
          (product.count == 1 ? multiply_few<1> : multiply_few<2>)(product, block, groups, inputs, next);
          continue;
        }
      }
      multiply_many(product, block, groups, inputs, next, done + 8 < all_groups ? nullptr : product.placing);
    }
  }

 private:
  using Read = Type<kFormat>;
  static constexpr int kBytes = Read::kBytes * kStripRows;

  // The K types' shifts differ from group to group, and are cheapest as constants.
  template <typename Work>
  __attribute__((always_inline)) static void for_each_group(int groups, const Work& work) {
    if constexpr (Read::kScheme.rounding == Rounding::kBlocks) {
#pragma GCC unroll 8
      for (int g = 0; g < 8; ++g) work(g);
    } else {
#pragma GCC unroll 1
      for (int g = 0; g < groups; ++g) work(g);
    }
  }

  template <int kTokens>
  __attribute__((flatten)) static void multiply_few(const Matmul& product, Strips block, int groups,
                                                    const RoundedBlock* inputs, Strips next) {
    Prefetcher prefetcher(next, kBytes, groups);
    Scales scales[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) Read::scales(block.rows(v), groups, scales[v]);
    asm("" : "+m"(scales));
    Ints totals[kPanelVectors * kTokens];
    Tile<Read::kScheme, kPanelVectors, kTokens> tile(scales, inputs, product.tokens, product.sums, totals);
    for_each_group(groups, [&](int g) {
      prefetcher.visit();
      asm("" : "+r"(block.first));  // Stops the compiler from keeping a word on the stack for a later group.
      tile.add_group(g, [&](int step, int v) { return Read::weights(block.rows(v), g, step); });
    });
    tile.finish();
  }

  __attribute__((flatten)) static void multiply_many(const Matmul& product, Strips block, int groups,
                                                     const RoundedBlock* inputs, Strips next,
                                                     const Placing* placing) {
    constexpr int kRowTiles = kPanelVectors / kTileVectors;
    const int tiles = (product.count + kTileTokens - 1) / kTileTokens;
    Prefetcher prefetcher(next, kBytes, groups * kRowTiles * (1 + tiles));
    Unpacked unpacked;
    unpacked.groups = groups;
#pragma GCC unroll 1
    for (int v = 0; v < kPanelVectors; ++v) {
      const Rows rows = block.rows(v, product.matrix.codebook);
      Read::scales(rows, groups, unpacked.scales[v]);
      Words* out = &unpacked.weights[v / kTileVectors][0][v % kTileVectors];
      const auto prefetch = [&](int g) {
        if (g % kTileVectors == 0) prefetcher.visit();
      };
      if constexpr (has_codebook(kFormat)) {
        unpack_entries<kFormat>(rows, out, kTileVectors, prefetch);
      } else {
        for_each_group(groups, [&](int g) {
          prefetch(g);
#pragma GCC unroll 8
          for (int step = 0; step < kGroupSteps; ++step)
            out[(g * kGroupSteps + step) * kTileVectors] = Read::weights(rows, g, step);
        });
      }
    }
    for_each_tile<kTileTokens>(product.count, [&]<int kTokens>(int first) {
      for (int t = first; placing != nullptr && t < first + kTokens; ++t) prefetch_place(*placing, t);
      multiply_tile<Read::kScheme, kTokens>(unpacked, inputs, product.tokens + first,
                                            product.sums + first * kPanelRows, prefetcher);
    });
  }
};

template <Format kFormat>
inline Floats load_floats(const std::byte* from) {
  if constexpr (kFormat == Format::kF32) return load(from);
  if constexpr (kFormat == Format::kF16) return load_halves(from);
  return Floats(load_shorts(from) << 16);
}

template <Format kFormat, int kTokens>
__attribute__((noinline)) void multiply_floats(const Matmul& product, int lane, int first,
                                               Prefetcher& shared) {
  constexpr int kBytes = kFormat == Format::kF32 ? 4 : 2;
  const int columns = product.matrix.columns;
  const Strips panel{product.panel, product.matrix.run_bytes};
  const auto start = [&](int vector) { return panel.rows(vector).block + panel.rows(vector).lane * kBytes; };
  const std::byte* weights = start(lane / kLanes);
  const std::ptrdiff_t apart = start(lane / kLanes + 1) - weights;
  float* kept = product.sums + first * kPanelRows + lane;
  Prefetcher prefetcher = shared;
  const float* in[kTokens];
  Floats sums[kTokens][2];
#pragma GCC unroll 12
  for (int t = 0; t < kTokens; ++t) {
    in[t] = static_cast<const float*>(product.input) +
            static_cast<std::size_t>(product.tokens[first + t]) * columns;
    for (int v = 0; v < 2; ++v) sums[t][v] = load(kept + t * kPanelRows + v * kLanes);
  }
  for (int g = 0; g < columns; g += kGroup) {
    prefetcher.visit();
#pragma GCC unroll 1
    for (int i = g; i < g + kGroup; ++i, weights += kStripRows * kBytes) {
      const Floats low = load_floats<kFormat>(weights);
      const Floats high = load_floats<kFormat>(weights + apart);
#pragma GCC unroll 12
      for (int t = 0; t < kTokens; ++t) {
        const Floats value = splat(in[t][i]);
        sums[t][0] = fused(low, value, sums[t][0]);
        sums[t][1] = fused(high, value, sums[t][1]);
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < 2 * kTokens; ++i) put(kept + i / 2 * kPanelRows + i % 2 * kLanes, sums[i / 2][i % 2]);
  shared = prefetcher;
}

template <Format kFormat>
void multiply_float_panel(const Matmul& product) {
  const int tiles = (product.count + kFloatTileTokens - 1) / kFloatTileTokens;
  Prefetcher prefetcher({product.next, product.next_run_bytes}, static_cast<int>(product.matrix.strip_bytes),
                        tiles * kPanelVectors / 2 * (product.matrix.columns / kGroup));
  for (int lane = 0; lane < kPanelRows; lane += 2 * kLanes) {
    for_each_tile<kFloatTileTokens>(product.count, [&]<int kTokens>(int first) {
      multiply_floats<kFormat, kTokens>(product, lane, first, prefetcher);
    });
  }
}

template <int kNumber = 0>
void multiply_as_its_type(const Matmul& product) {
  constexpr auto kFormat = static_cast<Format>(kNumber);
  if (product.matrix.format != kFormat) {
    if constexpr (kFormat != Format::kIq3_S) multiply_as_its_type<kNumber + 1>(product);
  } else if constexpr (rounding_for(kFormat) == Rounding::kNone) {
    multiply_float_panel<kFormat>(product);
  } else {
    static_assert(Type<kFormat>::kScheme.rounding == rounding_for(kFormat));
    QuantizedPanel<kFormat>::multiply(product);
  }
}

void multiply(const Matmul& product) { multiply_as_its_type(product); }

void place(const Placing& placing) {
  for (int t = 0; t < placing.count; ++t) {
    const std::size_t row = placing.places[t] * placing.row_values;
    for (int i = 0; i < placing.values; i += kLanes) {
      Floats sum = load(placing.sums + t * kPanelRows + i);
      if (placing.residual != nullptr) sum += load_some(placing.residual + row + i, placing.values - i);
      put_some(placing.out + row + i, sum, placing.values - i);
    }
  }
}

}  // namespace
}  // namespace millrace::engine::cpu
