#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace millrace::cluster {

// One of Helix's .ini files. Its values look like Python, but are parsed and never evaluated: a number,
// `number * unit`, a word, or a list of numbers and words. Names of sections and keys are kept in lower case.
// Every failure is an InputError naming the file and line.
class Ini {
 public:
  struct Value {
    std::string text;
    int line = 0;
  };
  struct Section {
    std::string title;  // The section's name as the file spells it.
    int line = 0;
    std::map<std::string, Value> values;
  };
  enum class Unit { kBytes, kBytesPerSecond, kSeconds };

  explicit Ini(const fs::path& path);

  [[nodiscard]] const std::map<std::string, Section>& sections() const { return sections_; }
  [[nodiscard]] const Section* find(std::string_view name) const;
  [[nodiscard]] const Section& section(std::string_view name) const;
  [[nodiscard]] const Value& value(const Section& section, const std::string& key) const;
  void allow_only(const Section& section, const std::vector<std::string>& keys) const;

  [[nodiscard]] int integer(const Value& value) const;
  [[nodiscard]] double amount(const Value& value, Unit unit) const;
  [[nodiscard]] std::vector<Value> list(const Value& value) const;  // Words lose their quotes.
  [[nodiscard]] std::string place(int line) const;

 private:
  std::string name_;
  std::map<std::string, Section> sections_;
};

}  // namespace millrace::cluster
