#pragma once

#include <functional>

#include "text/jinja/lexer.h"
#include "text/jinja/value.h"

namespace millrace::text::jinja {

struct Scope;

// The state of one rendering.
struct Run {
  int line = 1;
  int depth = 0;
  double deadline_s = 0;
  const Scope* top = nullptr;
};

struct Scope {
  Run& run;
  const Scope* outer = nullptr;
  Dict names;

  [[nodiscard]] Value find(std::string_view name) const;
};

// Counts one level of recursion while it lives, and throws InputError if there are too many.
class Nesting {
 public:
  explicit Nesting(int& depth);
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

using Expression = std::function<Value(const Scope&)>;

// Without `conditional` it stops before an `if`, which in a for loop filters the items.
Expression parse_expression(Lexer& lexer, bool conditional = true);

}  // namespace millrace::text::jinja
