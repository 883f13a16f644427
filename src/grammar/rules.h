#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/automaton.h"

namespace millrace::grammar {

// A rule or a terminal, from `least` to `most` times.
struct Item {
  int rule = -1;
  std::string terminal;  // In XGrammar's notation.
  int least = 1;
  int most = 1;
};

using Sequence = std::vector<Item>;
using Alternatives = std::vector<Sequence>;

Item literal(std::u32string_view text);
Item one_of(const Characters& characters);

// How a string's characters are written.
enum class Spelling { kAsTheyAre, kJson, kSingleQuoted };

// A context-free grammar that is being built. Throws InputError once it has too many rules.
class Rules {
 public:
  Item add(Alternatives alternatives);
  // For a rule that refers to itself.
  Item reserve();
  Item define(const Item& reserved, Alternatives alternatives);
  Item repeat(const Item& item, int least, int most);

  [[nodiscard]] std::size_t size() const { return rules_.size(); }
  // Whether it is known to match nothing. One that is only reserved is not.
  [[nodiscard]] bool is_dead(const Item& item) const;

  // The texts of an automaton, each followed by `end`. They hold none but the given characters.
  Item texts(const Automaton& automaton, Spelling spelling, const Sequence& end = {},
             const Characters& alphabet = text_characters());
  // Any text of that length, in few rules however long it may be.
  Item any_text(int least, int most, Spelling spelling);
  // Bounded, since a model that may choose its spacing can write spaces until it runs out of tokens.
  Item space();

  // Without the parts that can never end, in which a reply would be caught. Empty if that is all of it.
  [[nodiscard]] std::string ebnf(const Item& root) const;

 private:
  Alternatives character(const Characters& characters, Spelling spelling, const Item& next);
  Item json_escapes(const Characters& characters);
  Item run_of(int count, bool exactly, Spelling spelling);
  [[nodiscard]] std::vector<bool> rules_that_end() const;

  std::vector<Alternatives> rules_;  // A reserved one matches the empty text.
  std::map<Characters, Item> escapes_;
  std::map<std::pair<Spelling, bool>, std::vector<Item>> runs_;
  std::map<Spelling, Item> endless_;
  std::optional<Item> space_;
};

}  // namespace millrace::grammar
