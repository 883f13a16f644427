#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "base/json.h"
#include "grammar/automaton.h"

namespace millrace::grammar {

// Tells whether values fit a JSON schema. Unlike Schema it refuses no schema, since tools that are not strict
// come with any: a keyword that is malformed or unknown, or takes too long to follow, rules nothing out.
class Validator {
 public:
  using Step = std::variant<std::string, std::size_t>;  // A member's name, or an item's index.
  using Path = std::span<const Step>;

  explicit Validator(const Json& schema) : root_(schema) {}  // The schema must outlive the validator.

  // Whether `value` may stand at `path`, provided that the rest of the document is suitable.
  bool admits(Path path, const Json& value);
  // Whether some value of the type of `example` may stand at `path`.
  bool admits_type_of(Path path, const Json& example);

 private:
  bool start(Path path, const Json& value, bool only_type);
  bool fits(const Json& schema, Path path, const Json& value, int depth);
  bool fits_below(const Json& schema, Path path, const Json& value, int depth);
  bool fits_keywords(const Json& schema, const Json& value, int depth);
  bool fits_string_keywords(const Json& schema, const std::string& text);
  bool matches(const std::string& pattern, const std::string& text);

  const Json& root_;
  bool only_type_ = false;
  int steps_left_ = 0;
  // Compiled patterns. An entry is empty if no automaton can follow its pattern.
  std::map<std::string, std::optional<Automaton>> patterns_;
};

}  // namespace millrace::grammar
