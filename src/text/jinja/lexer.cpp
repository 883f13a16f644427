#include "text/jinja/lexer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "base/error.h"

namespace millrace::text::jinja {
namespace {

using Kind = Lexeme::Kind;

constexpr std::string_view kSpaces = " \t\r\n";
constexpr std::array<std::string_view, 6> kPairs = {"==", "!=", "<=", ">=", "//", "**"};
// Each operator in a chain adds a level of recursion when it runs.
constexpr std::size_t kMaxLexemesInTag = 1000;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

std::size_t find_tag(std::string_view text) {
  for (std::size_t at = text.find('{'); at < text.size() - 1; at = text.find('{', at + 1)) {
    if (text[at + 1] == '{' || text[at + 1] == '%' || text[at + 1] == '#') return at;
  }
  return text.size();
}

}  // namespace

std::string_view Lexer::advance(std::size_t bytes) {
  const std::string_view passed = rest_.substr(0, bytes);
  line_ += static_cast<int>(std::ranges::count(passed, '\n'));
  if (!passed.empty()) at_line_start_ = passed.back() == '\n';
  rest_.remove_prefix(passed.size());
  return passed;
}

void Lexer::read(std::string_view source) {
  std::string unix_lines;
  for (std::size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") unix_lines += source[i] == '\r' ? '\n' : source[i];
  }
  if (unix_lines.ends_with('\n')) unix_lines.pop_back();
  rest_ = unix_lines;

  while (!rest_.empty()) {
    const bool began_line = at_line_start_;
    std::string_view text = advance(find_tag(rest_));
    const std::string_view opener = advance(2);
    const char control = rest_.starts_with('-') || rest_.starts_with('+') ? advance(1)[0] : ' ';
    if (control == '-') {
      text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
    } else if (control != '+' && (opener == "{%" || opener == "{#")) {
      const std::size_t indent = text.find_last_not_of(" \t") + 1;
      if (indent == 0 ? began_line : text[indent - 1] == '\n') text = text.substr(0, indent);
    }
    if (!text.empty()) lexemes_.push_back({Kind::kText, std::string(text), line_});

    if (opener == "{#") {
      const std::size_t end = rest_.find("#}");
      if (end == std::string_view::npos) throw InputError("a comment is never closed");
      const std::string_view comment = advance(end + 2);
      skip_after_tag(end > 0 ? comment[end - 1] : ' ', true);
    } else if (!opener.empty()) {
      lexemes_.push_back({opener == "{{" ? Kind::kPrint : Kind::kStatement, std::string(opener), line_});
      read_tag(opener == "{{" ? "}}" : "%}");
    }
  }
  lexemes_.push_back({Kind::kEnd, "the end", line_});
  complete_ = true;
}

void Lexer::skip_after_tag(char control, bool block) {
  if (control == '-') advance(rest_.find_first_not_of(kSpaces));
  if (control != '-' && control != '+' && block && rest_.starts_with('\n')) advance(1);
}

void Lexer::read_tag(std::string_view closer) {
  int braces = 0;
  for (std::size_t count = 0; count < kMaxLexemesInTag; ++count) {
    advance(rest_.find_first_not_of(kSpaces));
    if (rest_.empty()) throw InputError("'{}' is missing", closer);
    const char c = rest_[0];
    const bool controlled = (c == '-' || c == '+') && rest_.substr(1).starts_with(closer);
    if (braces == 0 && (controlled || rest_.starts_with(closer))) {
      lexemes_.push_back({Kind::kTagEnd, std::string(closer), line_});
      advance(controlled ? 3 : 2);
      return skip_after_tag(c, closer == "%}");
    }
    if (c == '"' || c == '\'') {
      read_string();
    } else if (is_word(c)) {
      std::size_t end = 1;
      const auto inside_number = [&] {
        const bool joins = rest_[end] == '.' || (rest_[end] == '-' && rest_[end - 1] == 'e');
        return is_digit(c) && joins && end + 1 < rest_.size() && is_digit(rest_[end + 1]);
      };
      while (end < rest_.size() && (is_word(rest_[end]) || inside_number())) ++end;
      lexemes_.push_back({is_digit(c) ? Kind::kNumber : Kind::kName, std::string(advance(end)), line_});
    } else {
      braces += c == '{' ? 1 : c == '}' ? -1 : 0;
      const bool pair = std::ranges::find(kPairs, rest_.substr(0, 2)) != kPairs.end();
      lexemes_.push_back({Kind::kSymbol, std::string(advance(pair ? 2 : 1)), line_});
    }
  }
  throw InputError("a tag has more than {} parts", kMaxLexemesInTag);
}

void Lexer::read_string() {
  constexpr std::string_view kEscapes = "ntrbfv\\'\"";
  const std::string_view quote = advance(1);
  std::string text;
  for (std::string_view c = advance(1); c != quote; c = advance(1)) {
    if (rest_.empty()) throw InputError("a string is never closed");
    if (c != "\\") {
      text += c;
    } else if (const auto escape = kEscapes.find(rest_[0]); escape != std::string_view::npos) {
      text += "\n\t\r\b\f\v\\'\""[escape];
      advance(1);
    } else if (rest_[0] == 'u' || rest_[0] == 'x') {
      const std::string_view digits = advance(rest_[0] == 'u' ? 5 : 3).substr(1);
      int code = 0;
      std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
      std::array<utf8proc_uint8_t, 4> bytes{};
      text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data()));
    } else if (rest_[0] == '\n') {
      advance(1);
    } else {
      text += '\\';
    }
  }
  lexemes_.push_back({Kind::kString, std::move(text), line_});
}

const Lexeme& Lexer::peek(std::size_t ahead) const {
  return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& Lexer::take() {
  const Lexeme& lexeme = peek();
  ++next_;
  return lexeme;
}

bool Lexer::sees(std::string_view word, std::size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Kind::kName || lexeme.kind == Kind::kSymbol) && lexeme.text == word;
}

bool Lexer::accept(std::string_view word) {
  if (!sees(word)) return false;
  ++next_;
  return true;
}

void Lexer::expect(std::string_view word) {
  if (!accept(word)) unexpected(std::format("'{}'", word));
}

std::string Lexer::expect(Kind kind, std::string_view what) {
  if (peek().kind != kind) unexpected(what);
  return take().text;
}

void Lexer::unexpected(std::string_view wanted) const {
  throw InputError("expected {}, not '{}'", wanted, peek().text.substr(0, 40));
}

}  // namespace millrace::text::jinja
