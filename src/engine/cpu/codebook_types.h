#pragma once

#include "engine/cpu/weight_types.h"

// The IQ2 and IQ3 types, whose weights are magnitudes from a codebook, with signs.
namespace millrace::engine::cpu {
namespace {

// Applies signs to one step's magnitudes, and adds `offset`. `signs` has a bit for each of a group's columns.
inline Words with_signs(Words magnitudes, Words signs, int step, std::uint32_t offset = 128) {
  using Wrapping = std::uint8_t __attribute__((vector_size(kLanes * 4)));
  const Words mask = (0x08040201U << step % 2 * 4) + Words{};
  const auto negative = Wrapping(in_register(Floats(Quads(spread(signs, step / 2) & mask) == Quads(mask))));
  return Words((Wrapping(magnitudes) ^ negative) - negative + Wrapping(offset * kEach + Words{}));
}

// Fills in the eighth sign bit of each byte. Only seven are stored, and the eighth makes the number of minus
// signs even.
inline Words with_eighth_signs(Words sevens) {
  Words odd = sevens ^ sevens << 4;
  odd ^= odd << 2;
  odd ^= odd << 1;
  return sevens | (odd & 0x80 * kEach);
}

inline Words packed_signs(Words word) {
  return with_eighth_signs((word & 0x7f) | (word << 1 & 0x7f00) | (word << 2 & 0x7f0000) |
                           (word << 3 & 0x7f000000));
}

inline Words odd_scale(Floats block, Words four_bits) {
  return Words(block * to_floats(Ints(four_bits & 15) * 2 + 1));
}

// The base of the types that store a scale in the top four bits of each group's word of signs.
template <int kFirst, int kStride, int kDivisor>
struct ScaledWithSigns {
  static constexpr Scheme kScheme{Rounding::kWide};
  static Words signs(Rows rows, int g) { return packed_signs(rows.word(kFirst + g * kStride)); }
  static void scales(Rows rows, int /*groups*/, Scales& out) {
    const Floats block = rows.half(0) * (1.0F / kDivisor);
    for (int g = 0; g < 8; ++g) out.runs[g] = odd_scale(block, rows.word(kFirst + g * kStride) >> 28);
  }
};

// The base of the types that have a four-bit scale for each half of a group.
template <int kFirst>
struct ScaledInHalves {
  static constexpr Scheme kScheme{Rounding::kWideHalves, 2};
  static constexpr int kBytes = kFirst + 8;
  static void scales(Rows rows, int /*groups*/, Scales& out) {
    const Floats block = rows.half(0) * 0.125F;
    for (int run = 0; run < 16; ++run)
      out.runs[run] = odd_scale(block, rows.word(kFirst + run / 8 * 4) >> run % 8 * 4);
  }
};

template <>
struct Type<Format::kIq2_XXS> : ScaledWithSigns<6, 8, 8> {
  static constexpr int kBytes = 66;
  static Words index(Rows rows, int g, int eight) { return byte_of(rows.word(2 + g * 8), eight); }
};

template <>
struct Type<Format::kIq2_XS> : ScaledInHalves<66> {
  static Words index(Rows rows, int g, int eight) {
    return rows.word(2 + g * 8 + eight / 2 * 4) >> eight % 2 * 16 & 511;
  }
  static Words signs(Rows rows, int g) {
    return with_eighth_signs(
        bits(pick(rows.word(2 + g * 8), 0x80800301) | pick(rows.word(6 + g * 8), 0x03018080), 1, 7));
  }
};

template <>
struct Type<Format::kIq2_S> : ScaledInHalves<74> {
  static Words index(Rows rows, int g, int eight) {
    return byte_of(rows.word(2 + g * 4), eight) |
           (rows.word(66 + g / 4 * 4) >> g % 4 * 8 << (8 - 2 * eight) & 0x300);
  }
  static Words signs(Rows rows, int g) { return rows.word(34 + g * 4); }
};

template <>
struct Type<Format::kIq3_XXS> : ScaledWithSigns<66, 4, 4> {
  static constexpr int kBytes = 98;
  static Words index(Rows rows, int g, int step) {
    return byte_of(rows.word(2 + g * 8 + step / 4 * 4), step % 4);
  }
};

template <>
struct Type<Format::kIq3_S> {
  static constexpr Scheme kScheme{Rounding::kBlocks, 2};
  static constexpr int kBytes = 110;
  static Words index(Rows rows, int g, int step) {
    return byte_of(rows.word(2 + g * 8 + step / 4 * 4), step % 4) |
           (rows.word(66 + g / 4 * 4) >> g % 4 * 8 << (8 - step) & 0x100);
  }
  static Words signs(Rows rows, int g) { return rows.word(74 + g * 4); }
  static void scales(Rows rows, int /*groups*/, Scales& out) {
    out.block = rows.half(0);
    for (int run = 0; run < 16; ++run)
      out.runs[run] = Words(factor_from(bits(rows.word(106), run / 2 % 2 * 4, 4, 1) | kEach, run / 4));
  }
};

constexpr bool has_codebook(Format format) { return format >= Format::kIq2_XXS; }

// Unpacks a block's weights into `out`, each step `stride` vectors after the last. Calls between(group)
// before each group.
template <Format kFormat, typename Between>
__attribute__((always_inline)) inline void unpack_entries(Rows rows, Words* out, int stride,
                                                          const Between& between) {
  using Read = Type<kFormat>;
  constexpr int kEntries = kFormat >= Format::kIq3_XXS ? 8 : 4;  // Codebook entries in a group.
  // All the indices come first, since reading one just after it was written would stall.
  alignas(Words) std::uint32_t indices[8][kEntries][kLanes];
  for (int g = 0; g < 8; ++g) {
#pragma GCC unroll 8
    for (int i = 0; i < kEntries; ++i) put(indices[g][i], Read::index(rows, g, i));
  }
  asm("" : "+m"(indices));
#pragma GCC unroll 1
  for (int g = 0; g < 8; ++g) {
    between(g);
    const Words signs = Read::signs(rows, g);
    Words entry{};
#pragma GCC unroll 8
    for (int step = 0; step < 8; ++step, out += stride) {
      if constexpr (kEntries == 8) {
        *out = with_signs(gather(rows.codebook, indices[g][step]), signs, step,
                          kFormat == Format::kIq3_S ? 32 : 128);
      } else {
        // An entry serves two steps: see entries_of().
        entry = step % 2 == 0 ? gather(rows.codebook, indices[g][step / 2]) : entry >> 4;
        *out = with_signs(shuffle(repeat(Sixteen{8, 25, 43}), bits(entry, 0, 4)), signs, step);
      }
    }
  }
}

}  // namespace
}  // namespace millrace::engine::cpu
