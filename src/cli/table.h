#pragma once

#include <string>
#include <vector>

#include "base/text.h"
#include "text/utf8.h"

namespace millrace::cli {

using TableRow = std::vector<std::string>;

// Lays the rows out as text, with the columns aligned on the left.
inline std::string table(const std::vector<TableRow>& rows) {
  std::vector<std::size_t> widths(rows[0].size());
  for (const TableRow& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], text::count_characters(row[i]));
  }
  std::string lines;
  for (const TableRow& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i)
      line += row[i] + std::string(widths[i] + 2 - text::count_characters(row[i]), ' ');
    lines += std::string(trim(line)) + "\n";
  }
  return lines;
}

}  // namespace millrace::cli
