#include "grammar/pattern.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::grammar {
namespace {

constexpr int kMaxGroupDepth = 64;
constexpr int kMaxRepeats = 100'000;

struct Expression {
  enum class Kind { kSequence, kChoice, kRepeat, kCharacter, kStart, kEnd, kAhead, kNotAhead };
  Kind kind = Kind::kSequence;
  std::vector<Expression> parts;
  Characters characters;
  int least = 0;
  int most = kUnbounded;
};

// A character class: the characters that it holds in every dialect of regular expressions (`surely`), and in
// at least one (`perhaps`).
struct CharacterClass {
  Characters surely;
  Characters perhaps;

  static CharacterClass exactly(const Characters& characters) { return {characters, characters}; }
  [[nodiscard]] CharacterClass negated() const { return {all_but(perhaps), all_but(surely)}; }
  void add(const CharacterClass& other) {
    surely.insert(surely.end(), other.surely.begin(), other.surely.end());
    perhaps.insert(perhaps.end(), other.perhaps.begin(), other.perhaps.end());
  }
};

CharacterClass named_class(char32_t letter) {
  if (letter == 'd') return {{{'0', '9'}}, category("Nd")};
  if (letter == 's') {
    CharacterClass spaces = CharacterClass::exactly(category("Z"));
    spaces.add({{{'\t', '\r'}}, {{'\t', '\r'}, {0x1c, 0x1f}, {0x85, 0x85}, {0xfeff, 0xfeff}}});
    return spaces;
  }
  CharacterClass word = CharacterClass::exactly({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  for (const char* name : {"L", "M", "N", "Pc"}) word.add({{}, category(name)});
  return word;
}

class PatternReader {
 public:
  using Kind = Expression::Kind;

  explicit PatternReader(std::u32string_view text) : rest_(text) {}

  Expression whole() {
    Expression expression = choice(0);
    if (!rest_.empty()) throw InputError("it has a ')' too many");
    return expression;
  }

 private:
  bool accept(std::u32string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  char32_t next() {
    if (rest_.empty()) throw InputError("it ends too soon");
    const char32_t c = rest_.front();
    rest_.remove_prefix(1);
    return c;
  }

  std::string up_to(char32_t end) {
    std::u32string text;
    for (char32_t c = next(); c != end; c = next()) text += c;
    return encoded(text);
  }

  Expression choice(int depth) {
    if (depth > kMaxGroupDepth) throw InputError("its groups nest deeper than {} levels", kMaxGroupDepth);
    Expression all{Kind::kChoice};
    do {
      Expression& sequence = all.parts.emplace_back();
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')')
        sequence.parts.push_back(repeated(atom(depth)));
    } while (accept(U"|"));
    return all;
  }

  std::optional<int> count() {
    std::optional<int> number;
    while (!rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9') {
      number = number.value_or(0) * 10 + static_cast<int>(next() - '0');
      if (*number > kMaxRepeats) throw InputError("it repeats more than {} times", kMaxRepeats);
    }
    return number;
  }

  std::optional<std::pair<int, int>> quantifier() {
    if (accept(U"*")) return {{0, kUnbounded}};
    if (accept(U"+")) return {{1, kUnbounded}};
    if (accept(U"?")) return {{0, 1}};
    const std::u32string_view before = rest_;
    if (accept(U"{")) {
      const std::optional<int> least = count();
      const std::optional<int> most = accept(U",") ? count() : least;
      if (least && most && *most < *least)
        throw InputError("its counts {{{},{}}} are out of order", *least, *most);
      if ((least || most) && accept(U"}")) return {{least.value_or(0), most.value_or(kUnbounded)}};
    }
    rest_ = before;
    return std::nullopt;
  }

  Expression repeated(Expression inner) {
    const auto counts = quantifier();
    if (!counts) return inner;
    accept(U"?");  // Laziness changes only which match is found.
    Expression repeat{.kind = Kind::kRepeat, .least = counts->first, .most = counts->second};
    repeat.parts.push_back(std::move(inner));
    return repeat;
  }

  Expression atom(int depth) {
    if (quantifier()) throw InputError("it repeats nothing, or a repetition");
    if (accept(U"^") || accept(U"\\A")) return {Kind::kStart};
    if (accept(U"$") || accept(U"\\Z") || accept(U"\\z")) return {Kind::kEnd};
    if (accept(U"(")) return group(depth);
    const CharacterClass found =
        accept(U".")   ? CharacterClass::exactly(all_but({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}))
        : accept(U"[") ? bracketed()
                       : single(false);
    return {.kind = Kind::kCharacter,
            .characters = tidied(negations_ % 2 == 0 ? found.surely : found.perhaps)};
  }

  Expression group(int depth) {
    if (accept(U"?<=") || accept(U"?<!")) throw InputError("it looks behind");
    Expression whole{accept(U"?=") ? Kind::kAhead : accept(U"?!") ? Kind::kNotAhead : Kind::kSequence};
    if (whole.kind == Kind::kSequence && !accept(U"?:")) {
      if (accept(U"?<") || accept(U"?P<")) up_to('>');
      if (accept(U"?")) throw InputError("it has flags or an unknown kind of group");
    }
    const int negations = whole.kind == Kind::kNotAhead ? 1 : 0;
    negations_ += negations;
    whole.parts.push_back(choice(depth + 1));
    negations_ -= negations;
    if (!accept(U")")) throw InputError("it lacks a ')'");
    return whole;
  }

  CharacterClass bracketed() {
    const bool negated = accept(U"^");
    const auto is_one = [](const CharacterClass& found) {
      return found.perhaps.size() == 1 && found.perhaps[0].first == found.perhaps[0].second;
    };
    CharacterClass all;
    while (!accept(U"]")) {
      if (rest_.starts_with(U"[:")) throw InputError("it has a POSIX class");
      const CharacterClass low = single(true);
      all.add(low);
      if (!is_one(low) || rest_.starts_with(U"-]") || !accept(U"-")) continue;
      const CharacterClass high = single(true);
      if (!is_one(high) || high.surely[0].first < low.surely[0].first) throw InputError("it has a bad range");
      all.add(CharacterClass::exactly({{low.surely[0].first, high.surely[0].first}}));
    }
    return negated ? all.negated() : all;
  }

  char32_t code(int digits) {
    std::string text = accept(U"{") ? up_to('}') : "";
    if (text.empty()) {
      while (std::ssize(text) < digits) text += encoded(std::u32string(1, next()));
    }
    unsigned value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, 16);
    if (error != std::errc() || end != text.data() + text.size() || value > kLastCharacter)
      throw InputError("'{}' is not the number of a character", text);
    if (value / 0x400 == 0xd800 / 0x400 && accept(U"\\u"))
      return 0x10000 + ((value & 0x3ff) << 10) + (code(4) & 0x3ff);
    return value;
  }

  CharacterClass single(bool in_brackets) {
    const auto one = [](char32_t c) { return CharacterClass::exactly({{c, c}}); };
    if (!accept(U"\\")) return one(next());
    const char32_t c = next();
    if (c == 'd' || c == 'w' || c == 's') return named_class(c);
    if (c == 'D' || c == 'W' || c == 'S') return named_class(c - 'A' + 'a').negated();
    if (c == 'x' || c == 'u') return one(code(c == 'x' ? 2 : 4));
    if (c == 'p' || c == 'P') {
      const std::string name = accept(U"{") ? up_to('}') : encoded(std::u32string(1, next()));
      const CharacterClass found = CharacterClass::exactly(category(name));
      if (found.surely.empty()) throw InputError("\\p{{{}}} is not a general category", name);
      return c == 'p' ? found : found.negated();
    }
    if (const std::size_t place = std::u32string_view(U"tnvfr").find(c); place != std::u32string_view::npos)
      return one(static_cast<char32_t>('\t' + place));
    if (c == '0' || (c == 'b' && in_brackets)) return one(c == '0' ? U'\0' : U'\b');
    if (c < 128 && std::isalnum(static_cast<int>(c)) != 0)
      throw InputError("it has \\{}", static_cast<char>(c));
    return one(c);
  }

  std::u32string_view rest_;
  int negations_ = 0;
};

// Builds from the end, so that a lookahead knows all that follows it. Gives the state before `expression`.
int build_before(Network& network, const Expression& expression, int next, bool in_loop) {
  using Kind = Expression::Kind;
  using When = Network::When;
  const auto inner = [&](int after, bool loops) {
    return build_before(network, expression.parts[0], after, loops);
  };
  if (expression.kind == Kind::kSequence) {
    for (auto part = expression.parts.rbegin(); part != expression.parts.rend(); ++part)
      next = build_before(network, *part, next, in_loop);
    return next;
  }
  int start = network.add();
  if (expression.kind == Kind::kChoice) {
    for (const Expression& part : expression.parts)
      network.skip(start, build_before(network, part, next, in_loop));
  } else if (expression.kind == Kind::kCharacter) {
    network.take(start, expression.characters, next);
  } else if (expression.kind == Kind::kStart || expression.kind == Kind::kEnd) {
    network.skip(start, next, expression.kind == Kind::kStart ? When::kAtStart : When::kAtEnd);
  } else if (expression.kind == Kind::kRepeat) {
    network.skip(start, next);
    if (expression.most == kUnbounded) network.skip(start, inner(start, true));
    for (int count = expression.least; count < expression.most; ++count) {
      const int more = inner(start, in_loop);
      start = network.add();
      network.skip(start, more);
      network.skip(start, next);
    }
    for (int count = 0; count < expression.least; ++count) start = inner(start, in_loop);
  } else {
    if (in_loop) throw InputError("it looks ahead inside an endless repetition");
    const int ahead = inner(Network::kAnything, false);
    for (const bool at_start : {true, false}) {
      const Automaton rest = network.automaton(next, at_start);
      const Automaton seen = network.automaton(ahead, at_start);
      network.skip(start, network.add(expression.kind == Kind::kAhead ? rest & seen : rest - seen),
                   at_start ? When::kAtStart : When::kPastStart);
    }
  }
  return start;
}

}  // namespace

Automaton matching(std::string_view pattern) {
  const std::u32string text = decoded(pattern);
  Network network;
  const int start = network.add();
  network.take(start, all_but({}), start);
  network.skip(start, build_before(network, PatternReader(text).whole(), Network::kAnything, false));
  return network.automaton(start);
}

}  // namespace millrace::grammar
