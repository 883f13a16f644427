#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "grammar/matcher.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace millrace::text {

// Makes the grammars of one model's replies. Any thread may use it.
class ReplyGrammars {
 public:
  explicit ReplyGrammars(const Tokenizer& tokenizer);

  // Returns a matcher at the reply's start. Throws InputError for a schema that is invalid or cannot be
  // enforced, and heeds the thread's Budget.
  [[nodiscard]] grammar::Matcher compile(const ReplyFormat& format) const;

 private:
  [[nodiscard]] std::u32string with_markers(std::string_view text) const;
  [[nodiscard]] const grammar::Compiler& compiler() const;

  const Tokenizer& tokenizer_;
  std::unordered_map<Token, char32_t> markers_;
  // The compiler is made on first use, since sorting a large vocabulary would delay every start.
  mutable std::once_flag made_;
  mutable std::optional<grammar::Compiler> compiler_;
};

}  // namespace millrace::text
