#include "cluster/ini.h"

#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "cluster/names.h"

namespace millrace::cluster {
namespace {

struct NamedUnit {
  std::string_view name;
  Ini::Unit unit;
  double factor;
};

// Helix's rates are bytes a second, whatever their names say.
constexpr NamedUnit kUnits[] = {{"mbps", Ini::Unit::kBytesPerSecond, 1e6},
                                {"kbps", Ini::Unit::kBytesPerSecond, 1e3},
                                {"gbps", Ini::Unit::kBytesPerSecond, 1e9},
                                {"GB", Ini::Unit::kBytes, 1e9},
                                {"MB", Ini::Unit::kBytes, 1e6},
                                {"KB", Ini::Unit::kBytes, 1e3},
                                {"Byte", Ini::Unit::kBytes, 1},
                                {"MilliSec", Ini::Unit::kSeconds, 1e-3},
                                {"Sec", Ini::Unit::kSeconds, 1}};

std::string unquoted(std::string_view text) {
  text = trim(text);
  if (text.size() >= 2 && (text[0] == '\'' || text[0] == '"') && text.back() == text[0]) {
    text = text.substr(1, text.size() - 2);
  }
  return std::string(text);
}

std::string shown(std::string_view text) { return printable(text.substr(0, 80)); }

}  // namespace

Ini::Ini(const fs::path& path) : name_(path.string()) {
  const std::string content = read_text(path);
  Section* current = nullptr;
  int number = 0;
  for (const std::string_view whole : split(content, '\n')) {
    ++number;
    const std::string_view line = trim(whole.substr(0, whole.find_first_of("#;")));
    if (line.empty()) continue;
    if (line.starts_with('[') && line.ends_with(']')) {
      const std::string title(trim(line.substr(1, line.size() - 2)));
      const auto [entry, added] = sections_.try_emplace(lower(title), Section{title, number, {}});
      if (!added)
        throw InputError("{}: [{}] is already on line {}", place(number), shown(title), entry->second.line);
      current = &entry->second;
      continue;
    }
    const std::size_t equals = line.find_first_of("=:");
    if (equals == std::string_view::npos || current == nullptr) {
      throw InputError("{}: expected [Section], or key=value below one, not \"{}\"", place(number),
                       shown(line));
    }
    const std::string key = lower(trim(line.substr(0, equals)));
    const auto [entry, added] =
        current->values.try_emplace(key, Value{unquoted(line.substr(equals + 1)), number});
    if (!added)
      throw InputError("{}: {} is already set on line {}", place(number), shown(key), entry->second.line);
  }
}

const Ini::Section* Ini::find(std::string_view name) const {
  const auto found = sections_.find(lower(name));
  return found == sections_.end() ? nullptr : &found->second;
}

const Ini::Section& Ini::section(std::string_view name) const {
  if (const Section* found = find(name)) return *found;
  throw InputError("{}: the section [{}] is missing", name_, name);
}

const Ini::Value& Ini::value(const Section& section, const std::string& key) const {
  const auto found = section.values.find(key);
  if (found == section.values.end())
    throw InputError("{}: [{}] needs {}", place(section.line), section.title, key);
  return found->second;
}

void Ini::allow_only(const Section& section, const std::vector<std::string>& keys) const {
  for (const auto& [key, value] : section.values) require_known(key, keys, "key", place(value.line));
}

int Ini::integer(const Value& value) const {
  const auto number = parse_number(value.text);
  if (!number || *number != std::floor(*number) || *number < 0 || *number > 2e9) {
    throw InputError("{}: \"{}\" is not a whole number from 0 to 2000000000", place(value.line),
                     shown(value.text));
  }
  return static_cast<int>(*number);
}

double Ini::amount(const Value& value, Unit unit) const {
  const auto parts = split(value.text, '*');
  const auto number = parse_number(parts[0]);
  if (number && parts.size() == 1) return *number;
  std::vector<std::string> allowed;
  for (const NamedUnit& named : kUnits) {
    if (named.unit != unit) continue;
    if (number && parts.size() == 2 && lower(trim(parts[1])) == lower(named.name) &&
        std::abs(*number) < 1e15) {
      return *number * named.factor;
    }
    allowed.emplace_back(named.name);
  }
  throw InputError("{}: \"{}\" is not a number, or a number * one of {}", place(value.line),
                   shown(value.text), join(allowed, ", "));
}

std::vector<Ini::Value> Ini::list(const Value& value) const {
  if (!value.text.starts_with('[') || !value.text.ends_with(']')) {
    throw InputError("{}: \"{}\" is not a list such as [0, 1]", place(value.line), shown(value.text));
  }
  std::vector<Value> items;
  for (const auto item : split(std::string_view(value.text).substr(1, value.text.size() - 2), ',')) {
    if (!trim(item).empty()) items.push_back({unquoted(item), value.line});
  }
  return items;
}

std::string Ini::place(int line) const { return std::format("{}:{}", name_, line); }

}  // namespace millrace::cluster
