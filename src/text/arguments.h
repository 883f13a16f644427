#pragma once

#include <string>

#include "chat/parser.h"
#include "grammar/python_spellings.h"
#include "grammar/validator.h"

namespace millrace::text {

// Many formats write each argument of a call as bare text between tags, so that 5 may be a number or a
// string. This makes JSON of such arguments, with the types that the tool's schema gives them.
class ArgumentTyper {
 public:
  ArgumentTyper(const Json& schema, grammar::PythonSpellings python);  // The schema must outlive this object.

  // Returns the call's arguments as JSON. For a call that is not whole yet, it returns only the beginning
  // that is already certain.
  [[nodiscard]] std::string json_of(const chat::ToolCall& call);

 private:
  using Argument = chat::WrittenArgument;

  [[nodiscard]] bool fits_schema(const std::string& json);
  void write_members(const std::vector<Argument>& members, bool as_array, bool is_whole, std::string& json);
  void write_value(const Argument& argument, std::string& json);
  [[nodiscard]] std::string whole_value(const Argument& argument);
  [[nodiscard]] std::string beginning_of_value(const Argument& argument);
  [[nodiscard]] bool may_be(const Json& example);

  grammar::Validator validator_;
  grammar::PythonSpellings python_;
  // Whether the schema has branches, so that one argument's type may depend on another's value.
  bool has_branches_;
  std::vector<grammar::Validator::Step> path_;
  // Some values fit their schema both as a string and as another type. `ambiguous_` counts them, and bit i of
  // `swapped_` chooses the less likely type for the i-th of them.
  int ambiguous_ = 0;
  unsigned swapped_ = 0;
};

}  // namespace millrace::text
