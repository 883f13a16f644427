#pragma once

#include <ggml.h>

#include <optional>

#include "engine/cpu/kernels.h"

namespace millrace::engine::cpu {

std::optional<Format> format_of(ggml_type type);

// The layout, without data, of a matrix that the kernels can multiply; empty for any other.
std::optional<PackedMatrix> packed_layout(ggml_type type, int rows, int columns, int strip_rows);

inline int panels_of(const PackedMatrix& matrix) { return (matrix.rows + kPanelRows - 1) / kPanelRows; }

// The packed size of one expert's matrix.
inline std::size_t bytes_of(const PackedMatrix& matrix) {
  return kPanelRows / matrix.strip_rows * matrix.run_bytes;
}

// Moves one row between ggml's layout and its place in the matrix whose memory starts at `packed`. Rows are
// counted through all the experts.
void pack_row(const PackedMatrix& matrix, std::byte* packed, std::int64_t row, const std::byte* from);
void unpack_row(const PackedMatrix& matrix, std::int64_t row, std::byte* to);

}  // namespace millrace::engine::cpu
