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
  std::string terminal;  // The terminal, in XGrammar's notation.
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
  // Reserves a rule for define() to fill in later, so that the rule can refer to itself.
  Item reserve();
  Item define(const Item& reserved, Alternatives alternatives);
  Item repeat(const Item& item, int least, int most);

  [[nodiscard]] std::size_t size() const { return rules_.size(); }
  // Whether `item` is known to match nothing. A rule that is reserved but not yet defined is not dead.
  [[nodiscard]] bool is_dead(const Item& item) const;

  // Returns a rule for the texts of an automaton, each followed by `end`. The texts hold only characters of
  // `alphabet`.
  Item texts(const Automaton& automaton, Spelling spelling, const Sequence& end = {},
             const Characters& alphabet = text_characters());
  // Returns a rule for any text of `least` to `most` characters. It takes few rules however long the text may
  // be.
  Item any_text(int least, int most, Spelling spelling);
  // Returns a rule for optional white space. Its length is bounded, since a model that may choose its spacing
  // can write spaces until it runs out of tokens.
  Item space();

  // Writes the grammar as EBNF, without the parts that can never end, in which a reply would be caught. The
  // result is empty if `root` itself can never end.
  [[nodiscard]] std::string ebnf(const Item& root) const;

 private:
  Alternatives character(const Characters& characters, Spelling spelling, const Item& next);
  Item json_escapes(const Characters& characters);
  Item run_of(int count, bool exactly, Spelling spelling);
  [[nodiscard]] std::vector<bool> rules_that_end() const;

  std::vector<Alternatives> rules_;  // A rule that is only reserved matches the empty text.
  std::map<Characters, Item> escapes_;
  std::map<std::pair<Spelling, bool>, std::vector<Item>> runs_;
  std::map<Spelling, Item> endless_;
  std::optional<Item> space_;
};

}  // namespace millrace::grammar
