#include "engine/cpu/packing.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "llama/codebooks.h"

namespace millrace::engine::cpu {
namespace {

// How a type's block is interleaved: in four-byte words, except for `before` bytes at its start and `after`
// bytes at its end, which go in smaller pieces.
struct Pieces {
  ggml_type type;
  int before = 0;
  int after = 0;
};

// In the order of Format.
constexpr Pieces kPieces[] = {
    {GGML_TYPE_F32},       {GGML_TYPE_F16, 2},     {GGML_TYPE_BF16, 2},    {GGML_TYPE_Q8_0, 2},
    {GGML_TYPE_Q5_0, 2},   {GGML_TYPE_Q4_0, 2},    {GGML_TYPE_MXFP4, 1},   {GGML_TYPE_IQ4_NL, 2},
    {GGML_TYPE_IQ4_XS, 4}, {GGML_TYPE_Q2_K, 0, 4}, {GGML_TYPE_Q3_K, 0, 2}, {GGML_TYPE_Q4_K, 4},
    {GGML_TYPE_Q5_K, 4},   {GGML_TYPE_Q6_K, 0, 2}, {GGML_TYPE_IQ2_XXS, 2}, {GGML_TYPE_IQ2_XS, 2},
    {GGML_TYPE_IQ2_S, 2},  {GGML_TYPE_IQ3_XXS, 2}, {GGML_TYPE_IQ3_S, 2}};

// Calls move(packed offset, plain offset, a value of the piece's type to XOR with) for each piece of a row.
template <typename Move>
void for_each_piece(const PackedMatrix& matrix, std::int64_t row, const Move& move) {
  const std::size_t inside = row % matrix.rows;
  const std::size_t strip_rows = matrix.strip_rows;
  const std::size_t lane = inside % strip_rows;
  const std::size_t strip = row / matrix.rows * bytes_of(matrix) +
                            inside % kPanelRows / strip_rows * matrix.run_bytes +
                            inside / kPanelRows * matrix.strip_bytes;
  std::size_t plain = 0;
  const auto run = [&](std::size_t bytes, auto flip) {
    for (const std::size_t end = plain + bytes; plain < end; plain += sizeof flip)
      move(strip + plain * strip_rows + lane * sizeof flip, plain, flip);
  };
  const auto [type, before, after] = kPieces[static_cast<int>(matrix.format)];
  const std::size_t row_bytes = matrix.strip_bytes / strip_rows;
  const std::size_t words = ggml_type_size(type) - before - after;
  for (std::size_t blocks = row_bytes / ggml_type_size(type); blocks > 0; --blocks) {
    before == 1 ? run(1, std::uint8_t{0}) : run(before, std::uint16_t{0});
    run(words, std::uint32_t{type == GGML_TYPE_Q8_0 ? 0x80808080 : 0});
    run(after, std::uint16_t{0});
  }
}

// An IQ3 entry is its four magnitudes. An IQ2 entry has eight, each one of three: their ranks are in the low
// halves of its bytes, and then in the high.
std::vector<std::uint32_t> entries_of(ggml_type type) {
  const llama::Codebook book = llama::codebook_of(type);
  std::vector<std::uint32_t> entries(book.magnitudes.size() / book.entry_size);
  for (std::size_t i = 0; i < book.magnitudes.size(); ++i) {
    const std::uint32_t magnitude = book.magnitudes[i];
    entries[i / book.entry_size] |= (book.entry_size == 4 ? magnitude : magnitude / 16 << i / 4 % 2 * 4)
                                    << i % 4 * 8;
  }
  return entries;
}

const std::uint32_t* codebook_of(Format format) {
  static const auto kBooks = [] {
    std::vector<std::vector<std::uint32_t>> books;
    for (const Pieces& pieces : kPieces) books.push_back(entries_of(pieces.type));
    return books;
  }();
  return kBooks[static_cast<int>(format)].data();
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
  const Pieces* found = std::ranges::find(kPieces, type, &Pieces::type);
  if (found == std::end(kPieces)) return std::nullopt;
  return static_cast<Format>(found - kPieces);
}

std::optional<PackedMatrix> packed_layout(ggml_type type, int rows, int columns, int strip_rows) {
  const std::optional<Format> format = format_of(type);
  if (!format || strip_rows == 0 || columns % kGroup != 0) return std::nullopt;
  PackedMatrix matrix{nullptr,    *format,
                      rows,       columns,
                      strip_rows, ggml_row_size(type, columns) * strip_rows,
                      0,          codebook_of(*format)};
  matrix.run_bytes = panels_of(matrix) * matrix.strip_bytes;
  return matrix;
}

void pack_row(const PackedMatrix& matrix, std::byte* packed, std::int64_t row, const std::byte* from) {
  for_each_piece(matrix, row, [=](std::size_t inside, std::size_t plain, auto flip) {
    copy_flipped(packed + inside, from + plain, flip);
  });
}

void unpack_row(const PackedMatrix& matrix, std::int64_t row, std::byte* to) {
  for_each_piece(matrix, row, [to, packed = matrix.data](std::size_t inside, std::size_t plain, auto flip) {
    copy_flipped(to + plain, packed + inside, flip);
  });
}

}  // namespace millrace::engine::cpu
