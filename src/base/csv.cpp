#include "base/csv.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/text.h"

namespace millrace {
namespace {

std::string key(std::string_view name) {
  std::string result = lower(name);
  std::erase_if(result, [](unsigned char c) { return std::isalnum(c) == 0; });
  return result;
}

std::optional<std::size_t> position(const Csv::Row& row, Csv::Names names) {
  for (const std::string_view name : names) {
    const auto cell = std::ranges::find(row.cells, key(name), key);
    if (cell != row.cells.end()) return cell - row.cells.begin();
  }
  return std::nullopt;
}

// Commas also occur inside numbers and titles, so another separator wins if most lines have it.
char choose_separator(const std::vector<std::string_view>& lines) {
  const auto filled = std::ranges::count_if(lines, [](auto line) { return !trim(line).empty(); });
  for (const char separator : {';', '\t', '|'}) {
    const auto has_it = [&](auto line) { return trim(line).find(separator) != std::string_view::npos; };
    if (2 * std::ranges::count_if(lines, has_it) > filled) return separator;
  }
  return ',';
}

// A spreadsheet's error values start with '#' too, and must be reported instead of skipped.
bool is_comment(std::string_view line) {
  constexpr std::string_view kErrors[] = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"};
  return line.starts_with('#') &&
         std::ranges::none_of(kErrors, [&](auto error) { return line.starts_with(error); });
}

std::vector<std::string> split_cells(std::string_view line, char separator) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (line[at] == '"' && quoted && line.substr(at + 1).starts_with('"')) {
      cells.back() += line[++at];
    } else if (line[at] == '"') {
      quoted = !quoted;
    } else if (line[at] == separator && !quoted) {
      cells.emplace_back();
    } else {
      cells.back() += line[at];
    }
  }
  for (std::string& cell : cells) cell = std::string(trim(cell));
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

// Whether the cell reads like 2,500 or 2.500, in which the mark could part thousands.
bool could_mark_thousands(std::string_view cell, char mark) {
  const std::size_t at = cell.find(mark);
  return at >= 1 && at <= 3 && cell[0] != '0' && cell.size() - at == 4;
}

bool has_decimal_point(const std::string& cell) {
  return cell.find('.') != std::string::npos && parse_number(cell) && !could_mark_thousands(cell, '.');
}

}  // namespace

Csv::Csv(const fs::path& path) : name_(path.string()) {
  const std::string content = read_text(path);
  const auto lines = split(content, '\n');
  const char separator = choose_separator(lines);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (is_comment(trim(lines[i]))) continue;
    auto cells = split_cells(lines[i], separator);
    if (!cells.empty()) rows_.push_back({static_cast<int>(i + 1), std::move(cells)});
  }
  // Spreadsheets separate cells with semicolons in the countries where a point marks thousands.
  const auto shows_decimals = [](const Row& row) {
    return std::ranges::any_of(row.cells, has_decimal_point);
  };
  points_are_decimal_ = separator != ';' || std::ranges::any_of(rows_, shows_decimals);
}

bool Csv::find_header(Names names) {
  const auto header =
      std::ranges::find_if(rows_, [&](const Row& row) { return position(row, names).has_value(); });
  if (header == rows_.end()) return false;
  header_ = *header;
  rows_.erase(rows_.begin(), header + 1);
  return true;
}

void Csv::skip_titles() {
  const auto numeric = [](const Row& row) { return parse_number(split(row.cells[0], ',')[0]).has_value(); };
  rows_.erase(rows_.begin(), std::ranges::find_if(rows_, numeric));
}

std::optional<std::size_t> Csv::find_column(Names names) const { return position(header_, names); }

std::size_t Csv::column(Names names) const {
  if (const auto found = find_column(names)) return *found;
  throw InputError("{}: no column is named \"{}\"", header_.line == 0 ? name_ : place(header_),
                   *names.begin());
}

const std::string& Csv::text(const Row& row, std::size_t column) const {
  if (column >= row.cells.size() || row.cells[column].empty()) {
    throw InputError("{}: column {} is empty", place(row), column + 1);
  }
  return row.cells[column];
}

double Csv::number(const Row& row, std::size_t column) const {
  std::string cell = text(row, column);
  for (const char mark : {',', '.'}) {
    if (!could_mark_thousands(cell, mark) || (mark == '.' && points_are_decimal_)) continue;
    throw InputError(
        "{}: the '{}' in \"{}\" could mark thousands or decimals; remove it, or add a 0 at the end",
        place(row), mark, cell);
  }
  std::ranges::replace(cell, ',', '.');
  if (const auto value = parse_number(cell)) return *value;
  throw InputError("{}: \"{}\" in column {} is not a number", place(row), text(row, column), column + 1);
}

std::string Csv::place(const Row& row) const { return std::format("{}:{}", name_, row.line); }

}  // namespace millrace
