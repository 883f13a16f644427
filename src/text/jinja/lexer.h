#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace millrace::text::jinja {

struct Lexeme {
  enum class Kind { kText, kPrint, kStatement, kTagEnd, kName, kString, kNumber, kSymbol, kEnd };

  Kind kind;
  std::string text;
  int line;
};

// A template cut into lexemes, with the whitespace rules that transformers turns on (trim_blocks and
// lstrip_blocks) already applied. Throws InputError, for which line() gives the place.
class Lexer {
 public:
  void read(std::string_view source);

  [[nodiscard]] const Lexeme& peek(std::size_t ahead = 0) const;
  const Lexeme& take();
  // For a name or a symbol.
  [[nodiscard]] bool sees(std::string_view word, std::size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string expect(Lexeme::Kind kind, std::string_view what);
  [[noreturn]] void unexpected(std::string_view wanted) const;

  [[nodiscard]] int line() const { return complete_ ? peek().line : line_; }

 private:
  std::string_view advance(std::size_t bytes);
  void read_tag(std::string_view closer);
  void read_string();
  void skip_after_tag(char control, bool block);

  std::string_view rest_;
  int line_ = 1;
  bool at_line_start_ = true;
  bool complete_ = false;
  std::vector<Lexeme> lexemes_;
  std::size_t next_ = 0;
};

}  // namespace millrace::text::jinja
