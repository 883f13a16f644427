#include "engine/cpu/packing.h"

#include <cstring>
#include <utility>

namespace millrace::engine::cpu {
namespace {

// Calls move(packed offset, plain offset, a value of the piece's type to XOR with) for each piece of a row.
template <typename Move>
void for_each_piece(const PackedMatrix& matrix, int row, const Move& move) {
  const std::size_t lane = row % kPanelRows;
  std::size_t packed = row / kPanelRows * matrix.panel_bytes;
  std::size_t plain = 0;
  const auto run = [&](int pieces, auto flip) {
    for (int i = 0; i < pieces; ++i, plain += sizeof flip, packed += sizeof flip * kPanelRows) {
      move(packed + lane * sizeof flip, plain, flip);
    }
  };
  if (matrix.format == Format::kF32) return run(matrix.columns, std::uint32_t{0});
  if (!is_quantized(matrix.format)) return run(matrix.columns, std::uint16_t{0});
  const bool wide = matrix.format == Format::kQ8;
  for (int groups = matrix.columns / kGroup; groups > 0; --groups) {
    run(1, std::uint16_t{0});
    run(wide ? kGroup / 4 : kGroup / 8, std::uint32_t{wide ? 0x80808080 : 0});
  }
}

template <typename Piece>
void copy_flipped(std::byte* to, const std::byte* from, Piece flip) {
  Piece piece;
  std::memcpy(&piece, from, sizeof piece);
  piece ^= flip;
  std::memcpy(to, &piece, sizeof piece);
}

}  // namespace

std::optional<Format> format_of(ggml_type type) {
  constexpr std::pair<ggml_type, Format> kFormats[] = {{GGML_TYPE_F32, Format::kF32},
                                                       {GGML_TYPE_F16, Format::kF16},
                                                       {GGML_TYPE_BF16, Format::kBf16},
                                                       {GGML_TYPE_Q8_0, Format::kQ8},
                                                       {GGML_TYPE_Q4_0, Format::kQ4}};
  for (const auto& [known, format] : kFormats) {
    if (known == type) return format;
  }
  return std::nullopt;
}

std::optional<PackedMatrix> packed_layout(ggml_type type, int rows, int columns) {
  const std::optional<Format> format = format_of(type);
  if (!format || columns % kGroup != 0) return std::nullopt;
  return PackedMatrix{nullptr, *format, rows, columns, ggml_row_size(type, columns) * kPanelRows};
}

void pack_row(const PackedMatrix& matrix, std::byte* packed, int row, const std::byte* from) {
  for_each_piece(matrix, row, [=](std::size_t inside, std::size_t plain, auto flip) {
    copy_flipped(packed + inside, from + plain, flip);
  });
}

void unpack_row(const PackedMatrix& matrix, int row, std::byte* to) {
  for_each_piece(matrix, row, [to, packed = matrix.data](std::size_t inside, std::size_t plain, auto flip) {
    copy_flipped(to + plain, packed + inside, flip);
  });
}

}  // namespace millrace::engine::cpu
