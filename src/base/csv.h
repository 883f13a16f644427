#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace millrace {

// A table as spreadsheets save it: commas, semicolons or tabs, quoted cells, title rows, blank lines and
// '#' comments. Every failure is an InputError naming the file and line.
class Csv {
 public:
  struct Row {
    int line = 0;
    std::vector<std::string> cells;  // Trimmed, without empty cells at the end.
  };
  using Names = std::initializer_list<std::string_view>;

  explicit Csv(const fs::path& path);

  // Takes the first row that has one of `names` as the header, and drops it and the title rows above it.
  // Names match whatever their case, spaces and punctuation. False if there is no such row.
  bool find_header(Names names);
  // For tables without a header: drops the leading rows that do not start with a number.
  void skip_titles();

  [[nodiscard]] std::optional<std::size_t> find_column(Names names) const;
  [[nodiscard]] std::size_t column(Names names) const;

  [[nodiscard]] const std::vector<Row>& rows() const { return rows_; }
  [[nodiscard]] const std::string& text(const Row& row, std::size_t column) const;
  // Takes a decimal comma or point, and refuses one that could as well mark thousands.
  [[nodiscard]] double number(const Row& row, std::size_t column) const;
  [[nodiscard]] std::string place(const Row& row) const;  // file:line

 private:
  std::string name_;
  bool points_are_decimal_ = true;
  Row header_;
  std::vector<Row> rows_;
};

}  // namespace millrace
