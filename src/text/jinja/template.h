#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace millrace::text::jinja {

// The Jinja that chat templates are written in: if, for, set, macro, break and continue, over Python's
// expressions. It reaches nothing outside its variables, and its time and depth are bounded. Both calls throw
// InputError with `name` and the line. Any thread may render.
class Template {
 public:
  Template(std::string_view source, std::string name);

  [[nodiscard]] std::string render(Dict variables) const;

  struct Block;

 private:
  std::string name_;
  std::shared_ptr<const Block> body_;
};

}  // namespace millrace::text::jinja
