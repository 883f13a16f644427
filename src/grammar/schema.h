#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "grammar/automaton.h"

namespace millrace::grammar {

// Parts of one schema that a value must all fit.
using Parts = std::vector<const Json*>;

// Reads a JSON schema, which must outlive it. Whatever is invalid or cannot be enforced throws InputError,
// naming the place and the keyword.
class Schema {
 public:
  struct Bounds {
    int least = 0;
    int most = kUnbounded;
  };
  struct Strings {
    Bounds length;
    std::optional<Automaton> texts;  // The allowed strings, if the schema limits more than their length.

    [[nodiscard]] Automaton automaton() const;
  };
  using IsEmpty = std::function<bool(const Parts& one_case)>;

  explicit Schema(const Json& root);

  [[nodiscard]] Parts whole() const { return {&root_}; }
  // The ways in which a value can fit `parts`. In a case, references and combinations have been followed, and
  // only the other keywords count. `is_empty` tells whether the branches of a oneOf exclude each other.
  std::vector<Parts> cases(const Parts& parts, const IsEmpty& is_empty);

  // In the functions below, `parts` must be one of the cases that cases() returns.
  [[nodiscard]] std::set<std::string> types(const Parts& parts) const;
  // Returns the values listed by "enum" or "const" that also fit the other keywords.
  std::optional<std::vector<const Json*>> listed_values(const Parts& parts);
  [[nodiscard]] Bounds bounds(const Parts& parts, const char* least_keyword, const char* most_keyword) const;
  [[nodiscard]] Automaton numbers(const Parts& parts, bool integers) const;
  Strings strings(const Parts& parts);
  [[nodiscard]] int tuple_length(const Parts& parts) const;
  Parts item(const Parts& parts, int index);
  [[nodiscard]] std::vector<std::string> declared_names(const Parts& parts) const;
  [[nodiscard]] std::set<std::string> required_names(const Parts& parts) const;
  Parts name_rules(const Parts& parts);
  Parts property(const Parts& parts, const std::string& name);
  // Divides the names that are not declared by what their values must fit.
  std::vector<std::pair<Automaton, Parts>> other_properties(const Parts& parts, const Automaton& names);

  [[noreturn]] void refuse(const Json& part, std::string_view keyword, std::string_view why) const;

 private:
  struct Pending {
    const Json* part;
    int depth;
    const char* choice = nullptr;  // The keyword among whose branches one is to be chosen.
  };

  const Json* under(const Json& part, const char* keyword);
  const Json* under(const Json& part, const char* keyword, const std::string& key);
  const Json* referred_to(const Json& part);
  void check(const Json& part) const;
  void expand(std::vector<Pending> pending, Parts done, const IsEmpty& is_empty, std::vector<Parts>& found);
  void choose(const Pending& choice, const std::vector<Pending>& pending, const Parts& done,
              const IsEmpty& is_empty, std::vector<Parts>& found);
  const Automaton& pattern(const Json& part, const char* keyword, const std::string& text);
  Parts applying_to(const Parts& parts, const std::function<bool(const Automaton&)>& matches,
                    const std::string* name);

  const Json& root_;
  std::map<const Json*, std::string> places_;
  std::map<std::string, Automaton> patterns_;
};

}  // namespace millrace::grammar
