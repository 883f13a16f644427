#pragma once

#include "engine/cpu/byte_products.h"

// Reads ggml's quantized types from a strip, a row in each lane. Each type gives, for one block of columns:
//   weights(rows, group, step)  four columns as positive bytes, with its rounding's offset added;
//   scales(rows, groups, out)   what its sums are multiplied by.
namespace millrace::engine::cpu {
namespace {

// A Zen 3 core reads four runs of memory faster than one, and a Zen 5 core one run faster than several.
constexpr int kStripRows = kLanes == 16 ? kPanelRows : 8;

// How a type's dot products are computed. Several types share a scheme.
struct Scheme {
  Rounding rounding;
  int runs = 1;      // How many sums a group is split into, so that each has its own scale or fits 16 bits.
  int minimums = 0;  // How many minimums a block has.
};

// The scales and minimums of one block, for a vector of rows.
struct Scales {
  Floats block;
  Floats minimum;
  // Each run's scale: a result of factor_from() if the type has a block scale, and otherwise a float.
  Words runs[2 * kBlock / kGroup];
  Ints minimums[kBlock / kGroup];  // Two in each lane.
};

// A vector of rows within a strip, addressed by the offsets that a row's bytes have in ggml's layout.
struct Rows {
  const std::byte* block;
  int lane;
  const std::uint32_t* codebook;

  [[nodiscard]] Words word(int at) const { return load<Words>(block + at * kStripRows + lane * 4); }
  [[nodiscard]] Floats half(int at) const { return load_halves(block + at * kStripRows + lane * 2); }
  [[nodiscard]] Words two_bytes(int at) const { return load_shorts(block + at * kStripRows + lane * 2); }
  [[nodiscard]] Words byte(int at) const { return load_unsigned(block + at * kStripRows + lane); }
};

constexpr std::uint32_t kEach = 0x01010101;

// In each byte, `count` bits from bit `from`, moved to bit `to`.
inline Words bits(Words bytes, int from, int count, int to = 0) {
  return (from > to ? bytes >> (from - to) : bytes << (to - from)) & (((1U << count) - 1) << to) * kEach;
}
inline Words byte_of(Words bytes, int byte) { return bytes >> 8 * byte & 0xff; }
inline Words minus(Words bytes, std::int8_t value) { return Words(Quads(bytes) - value); }

// Reads four-bit codes. A group's 16 bytes hold its first half in their low bits, and its second in their
// high bits.
inline Words nibbles(Rows rows, int at, int step, int to = 0) {
  return bits(rows.word(at + step % 4 * 4), step / 4 * 4, 4, to);
}

inline void put_factors(Words bytes, Words* to) {
  for (int i = 0; i < 4; ++i) to[i] = Words(factor_from(bytes, i));
}
inline void put_minimums(Words bytes, Ints* to) {
  to[0] = Ints(pick(bytes, 0x80018000));
  to[1] = Ints(pick(bytes, 0x80038002));
}

// Types whose blocks are single groups, each led by an F16 scale.
template <int kGroupBytes, int kWeightsTimes = 1>
struct Grouped {
  static constexpr int kBytes = kGroupBytes * kBlock / kGroup;
  static void scales(Rows rows, int groups, Scales& out) {
    for (int g = 0; g < groups; ++g) out.runs[g] = Words(rows.half(g * kGroupBytes) * (1.0F / kWeightsTimes));
  }
};

template <Format>
struct Type;

template <>
struct Type<Format::kQ8_0> : Grouped<34> {
  static constexpr Scheme kScheme{Rounding::kWide};
  static Words weights(Rows rows, int g, int step) { return rows.word(g * 34 + 2 + step * 4); }
};

template <>
struct Type<Format::kQ5_0> : Grouped<22> {
  static constexpr Scheme kScheme{Rounding::kNarrow};
  static Words weights(Rows rows, int g, int step) {
    const Words fifth = spread(rows.word(g * 22 + 2), step / 2) & 0x08040201U << step % 2 * 4;
    return nibbles(rows, g * 22 + 6, step) | (~Words(Quads(fifth) == 0) & 16 * kEach);
  }
};

template <>
struct Type<Format::kQ4_0> : Grouped<18, 2> {
  static constexpr Scheme kScheme{Rounding::kNarrow};
  static Words weights(Rows rows, int g, int step) { return nibbles(rows, g * 18 + 2, step, 1); }
};

template <>
struct Type<Format::kMxfp4> {
  static constexpr Scheme kScheme{Rounding::kNarrow};
  static constexpr int kBytes = 17 * kBlock / kGroup;
  static Words weights(Rows rows, int g, int step) {
    const Sixteen doubled{16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    return shuffle(repeat(doubled), nibbles(rows, g * 17 + 1, step));
  }
  // Scales under 2^-126 become 0.
  static void scales(Rows rows, int groups, Scales& out) {
    for (int g = 0; g < groups; ++g) {
      const Words exponent = rows.byte(g * 17);
      out.runs[g] = (exponent > 0 ? exponent - 1 : exponent) << 23;
    }
  }
};

inline Words non_linear(Words codes) {
  return shuffle(repeat(Sixteen{1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}),
                 codes);
}

template <>
struct Type<Format::kIq4_NL> : Grouped<18> {
  static constexpr Scheme kScheme{Rounding::kWide};
  static Words weights(Rows rows, int g, int step) { return non_linear(nibbles(rows, g * 18 + 2, step)); }
};

template <>
struct Type<Format::kIq4_XS> {
  static constexpr Scheme kScheme{Rounding::kWide};
  static constexpr int kBytes = 136;
  static Words weights(Rows rows, int g, int step) { return non_linear(nibbles(rows, 8 + g * 16, step)); }
  static void scales(Rows rows, int /*groups*/, Scales& out) {
    const Floats block = rows.half(0);
    const Words high = rows.two_bytes(2) << 4;
    const Words low = rows.word(4);
    for (int g = 0; g < 8; ++g)
      out.runs[g] = Words(block * to_floats(Ints((low >> 4 * g & 15) | (high >> 2 * g & 48)) - 32));
  }
};

template <>
struct Type<Format::kQ2_K> {
  static constexpr Scheme kScheme{Rounding::kBlocks, 2, 16};
  static constexpr int kBytes = 84;
  static Words weights(Rows rows, int g, int step) {
    return bits(rows.word(16 + g / 4 * 32 + step * 4), g % 4 * 2, 2);
  }
  static void scales(Rows rows, int /*groups*/, Scales& out) {
    out.block = rows.half(80);
    out.minimum = rows.half(82);
    for (int i = 0; i < 4; ++i) {
      put_factors(bits(rows.word(4 * i), 0, 4), out.runs + 4 * i);
      put_minimums(bits(rows.word(4 * i), 4, 4), out.minimums + 2 * i);
    }
  }
};

// Q3_K's weights are read eight times too large, which gives them Q6_K's offset.
template <>
struct Type<Format::kQ3_K> {
  static constexpr Scheme kScheme{Rounding::kBlocks, 2};
  static constexpr int kBytes = 110;
  static Words weights(Rows rows, int g, int step) {
    return bits(rows.word(32 + g / 4 * 32 + step * 4), g % 4 * 2, 2, 3) | bits(rows.word(step * 4), g, 1, 5);
  }
  static void scales(Rows rows, int /*groups*/, Scales& out) {
    out.block = rows.half(108) * 0.125F;
    for (int i = 0; i < 4; ++i)
      put_factors(
          minus(bits(rows.word(96 + i % 2 * 4), i / 2 * 4, 4) | bits(rows.word(104), 2 * i, 2, 4), 32),
          out.runs + 4 * i);
  }
};

template <>
struct Type<Format::kQ4_K> {
  static constexpr Scheme kScheme{Rounding::kBlocks, 1, 8};
  static constexpr int kBytes = 144;
  static Words weights(Rows rows, int g, int step) {
    return bits(rows.word(16 + g / 2 * 32 + step * 4), g % 2 * 4, 4);
  }
  static void scales(Rows rows, int /*groups*/, Scales& out) {
    out.block = rows.half(0);
    out.minimum = rows.half(2);
    put_factors(bits(rows.word(4), 0, 6), out.runs);
    put_factors(bits(rows.word(12), 0, 4) | bits(rows.word(4), 6, 2, 4), out.runs + 4);
    put_minimums(bits(rows.word(8), 0, 6), out.minimums);
    put_minimums(bits(rows.word(12), 4, 4) | bits(rows.word(8), 6, 2, 4), out.minimums + 2);
  }
};

template <>
struct Type<Format::kQ5_K> {
  static constexpr Scheme kScheme{Rounding::kBlocks, kSumsInPairs ? 2 : 1, 8};
  static constexpr int kBytes = 176;
  static Words weights(Rows rows, int g, int step) {
    return bits(rows.word(48 + g / 2 * 32 + step * 4), g % 2 * 4, 4) |
           bits(rows.word(16 + step * 4), g, 1, 4);
  }
  static void scales(Rows rows, int groups, Scales& out) {
    Type<Format::kQ4_K>::scales(rows, groups, out);
    for (int run = 8 * kScheme.runs - 1; run > 0; --run) out.runs[run] = out.runs[run / kScheme.runs];
  }
};

template <>
struct Type<Format::kQ6_K> {
  static constexpr Scheme kScheme{Rounding::kBlocks, 2};
  static constexpr int kBytes = 210;
  static Words weights(Rows rows, int g, int step) {
    return bits(rows.word(g / 4 * 64 + g % 2 * 32 + step * 4), g / 2 % 2 * 4, 4) |
           bits(rows.word(128 + g / 4 * 32 + step * 4), g % 4 * 2, 2, 4);
  }
  static void scales(Rows rows, int /*groups*/, Scales& out) {
    out.block = rows.half(208);
    for (int i = 0; i < 4; ++i) put_factors(rows.word(192 + 4 * i), out.runs + 4 * i);
  }
};

}  // namespace
}  // namespace millrace::engine::cpu
