#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "grammar/members.h"
#include "grammar/python_spellings.h"

namespace millrace::grammar {

// How a model's values differ from plain JSON whose properties come in the schema's order.
struct Dialect {
  // If this is set, keys are bare, and each string lies unescaped between two such quotes.
  std::u32string quote;
  PythonSpellings python;  // Python spellings that are allowed beside those of JSON.
  bool any_order = false;  // Whether an object's members may come in any order.
  Characters markers;      // The markers that a string of unlimited length may hold.
};

// Rules for the values that fit one schema.
class Values {
 public:
  // One declared property name, or a set of undeclared names.
  using Names = std::variant<std::string, Automaton>;
  using WriteMember = std::function<Member(const Names& names, const Parts& value)>;

  // The schema must outlive this object.
  Values(Rules& rules, const Json& schema, Dialect dialect = {});

  Item value(const Parts& parts, bool strings_too = true);
  // Returns the strings that fit `parts`, unquoted and unescaped, or nothing if any string will do.
  std::optional<Automaton> strings(const Parts& parts);
  std::vector<Parts> cases(const Parts& parts);
  // The members of an object that fits one case, without its braces.
  Item members(const Parts& one_case, const WriteMember& write);

  Schema& schema() { return schema_; }

 private:
  struct Quoting {
    std::u32string mark;
    Spelling spelling;
  };

  Alternatives ways(const Parts& parts, bool strings_too);
  Item listed(const Json& value);
  Item key(const Names& names);
  Sequence string(const Parts& parts, const Quoting& quoting);
  Sequence array(const Parts& parts);
  Sequence object(const Parts& parts);
  Member other_members(const Parts& parts, const std::vector<std::string>& declared,
                       const std::optional<Automaton>& names, const WriteMember& write);

  Rules& rules_;
  Schema schema_;
  Dialect dialect_;
  std::vector<Quoting> quotings_;
  std::map<Spelling, Item> texts_with_markers_;
  std::map<std::pair<Parts, bool>, Item> known_;
  int depth_ = 0;
};

}  // namespace millrace::grammar
