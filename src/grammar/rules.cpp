#include "grammar/rules.h"

#include <algorithm>
#include <format>

#include "base/budget.h"

namespace millrace::grammar {
namespace {

constexpr std::size_t kMaxRules = 100'000;
// XGrammar finds the tokens that fit inside one rule once, but tries those that leave it at every step. So
// counted characters are a chain of rules, and only a whole chain is repeated.
constexpr int kChainLength = 256;
constexpr int kMostIndent = 40;

std::string escaped(char32_t c) {
  return c < 128 && std::isalnum(static_cast<int>(c)) != 0
             ? std::string(1, static_cast<char>(c))
             : std::format("\\U{:08x}", static_cast<unsigned>(c));
}

bool includes(const Characters& whole, const Characters& part) {
  return common_to(whole, part) == tidied(part);
}

bool needs_rule(const Item& item) { return item.rule >= 0 && item.least > 0; }

std::string notation_of(const Item& item) {
  std::string text = item.rule < 0 ? item.terminal : std::format("r{}", item.rule);
  if (item.least == 1 && item.most == 1) return text;
  if (item.most != kUnbounded) return std::format("{}{{{},{}}}", text, item.least, item.most);
  return item.least == 0 ? text + "*" : std::format("{}{{{},}}", text, item.least);
}

}  // namespace

Item literal(std::u32string_view text) {
  std::string quoted = "\"";
  for (const char32_t c : text) quoted += escaped(c);
  return {.terminal = quoted + '"'};
}

Item one_of(const Characters& characters) {
  std::string bracketed = "[";
  for (const auto& [low, high] : characters)
    bracketed += escaped(low) + (high > low ? "-" + escaped(high) : "");
  return {.terminal = bracketed + ']'};
}

Item Rules::add(Alternatives alternatives) { return define(reserve(), std::move(alternatives)); }

Item Rules::reserve() {
  Budget::check();
  if (rules_.size() == kMaxRules) throw InputError("it needs more than {} rules to follow", kMaxRules);
  rules_.emplace_back(1);
  return {static_cast<int>(rules_.size()) - 1};
}

Item Rules::define(const Item& reserved, Alternatives alternatives) {
  std::erase_if(alternatives, [&](const Sequence& sequence) {
    return std::ranges::any_of(sequence, [&](const Item& item) { return is_dead(item); });
  });
  rules_[reserved.rule] = std::move(alternatives);
  return reserved;
}

Item Rules::repeat(const Item& item, int least, int most) {
  if (most != kUnbounded && most < least) return add({});
  if (most == 0) return literal(U"");
  Item repeated = item.least == 1 && item.most == 1 ? item : add({{item}});
  repeated.least = least;
  repeated.most = most;
  return repeated;
}

bool Rules::is_dead(const Item& item) const { return needs_rule(item) && rules_[item.rule].empty(); }

Item Rules::json_escapes(const Characters& characters) {
  if (const auto known = escapes_.find(characters); known != escapes_.end()) return known->second;
  const auto has = [&](char32_t c) { return includes(characters, {{c, c}}); };
  const Item hex = one_of({{'0', '9'}, {'A', 'F'}, {'a', 'f'}});
  const auto among = [](std::u32string_view letters) {
    Characters set;
    for (const char32_t c : letters) set.emplace_back(c, c);
    return one_of(set);
  };
  Alternatives escapes;
  constexpr std::u32string_view kMeant = U"\"\\/\b\f\n\r\t";
  for (std::size_t i = 0; i < kMeant.size(); ++i) {
    if (has(kMeant[i])) escapes.push_back({literal({&U"\"\\/bfnrt"[i], 1})});
  }
  if (includes(characters, {{0, 0x7f}})) {
    escapes.push_back({literal(U"u00"), one_of({{'0', '7'}}), hex});
  } else {
    for (char32_t c = 0; c < ' '; ++c) {
      if (has(c)) escapes.push_back({literal(decoded(std::format("u{:04x}", static_cast<unsigned>(c))))});
    }
  }
  if (includes(characters, common_to(text_characters(), {{0x80, kLastCharacter}}))) {
    const Item d = among(U"Dd");
    escapes.push_back({literal(U"u00"), among(U"89ABCDEFabcdef"), hex});
    escapes.push_back({literal(U"u0"), among(U"123456789ABCDEFabcdef"), hex, hex});
    escapes.push_back({literal(U"u"), among(U"123456789ABCEFabcef"), hex, hex, hex});
    escapes.push_back({literal(U"u"), d, one_of({{'0', '7'}}), hex, hex});
    escapes.push_back(
        {literal(U"u"), d, among(U"89ABab"), hex, hex, literal(U"\\u"), d, among(U"CDEFcdef"), hex, hex});
  }
  return escapes_[characters] = add(std::move(escapes));
}

Alternatives Rules::character(const Characters& characters, Spelling spelling, const Item& next) {
  Alternatives ways;
  const char32_t quote = spelling == Spelling::kJson ? '"' : '\'';
  Characters unwritable{{0, 0}};
  if (spelling != Spelling::kAsTheyAre) unwritable = {{0, '\b'}, {'\v', 0x1f}, {quote, quote}, {'\\', '\\'}};
  // Some templates leave tabs and line breaks as they are between single quotes.
  if (spelling == Spelling::kJson) unwritable.emplace_back('\t', '\n');
  const Characters plain = common_to(characters, all_but(unwritable));
  if (!plain.empty()) ways.push_back({one_of(plain), next});
  if (spelling == Spelling::kAsTheyAre) return ways;
  ways.push_back({literal(U"\\"), json_escapes(characters), next});
  if (spelling == Spelling::kSingleQuoted && includes(characters, {{quote, quote}}))
    ways.push_back({literal(U"\\'"), next});
  return ways;
}

Item Rules::texts(const Automaton& automaton, Spelling spelling, const Sequence& end,
                  const Characters& alphabet) {
  if (automaton.states.empty()) return add({});
  std::vector<Item> states(automaton.states.size());
  std::ranges::generate(states, [&] { return reserve(); });
  for (std::size_t i = 0; i < states.size(); ++i) {
    std::map<int, Characters> ways;
    for (const Automaton::Edge& edge : automaton.states[i].edges)
      ways[edge.to].emplace_back(edge.low, edge.high);
    Alternatives alternatives;
    if (automaton.states[i].ends) alternatives.push_back(end);
    for (const auto& [to, characters] : ways)
      std::ranges::move(character(common_to(characters, alphabet), spelling, states[to]),
                        std::back_inserter(alternatives));
    define(states[i], std::move(alternatives));
  }
  return states[0];
}

Item Rules::run_of(int count, bool exactly, Spelling spelling) {
  std::vector<Item>& chain = runs_[{spelling, exactly}];
  if (chain.empty()) chain.push_back(literal(U""));
  while (std::ssize(chain) <= count) {
    Alternatives alternatives = character(text_characters(), spelling, chain.back());
    if (!exactly) alternatives.emplace_back();
    chain.push_back(add(std::move(alternatives)));
  }
  return chain[count];
}

Item Rules::any_text(int least, int most, Spelling spelling) {
  if (most != kUnbounded && most < least) return add({});
  if (most != kUnbounded && most <= kChainLength && least > 0)
    return texts(Automaton::of_length(least, most), spelling);
  const auto chains = [&](int fewest, int count) {
    return count == 0 ? literal(U"") : repeat(run_of(kChainLength, true, spelling), fewest, count);
  };
  Sequence text{chains(least / kChainLength, least / kChainLength),
                run_of(least % kChainLength, true, spelling)};
  if (most == kUnbounded) {
    if (!endless_.contains(spelling))
      endless_[spelling] = texts(Automaton::of_length(0, kUnbounded), spelling);
    text.push_back(endless_[spelling]);
    return add({text});
  }
  const int whole = (most - least) / kChainLength;
  Alternatives rest{{chains(whole, whole), run_of((most - least) % kChainLength, false, spelling)}};
  if (whole > 0) rest.push_back({chains(0, whole - 1), run_of(kChainLength - 1, false, spelling)});
  text.push_back(add(std::move(rest)));
  return add({text});
}

Item Rules::space() {
  if (space_) return *space_;
  const Item indent = repeat(one_of({{'\t', '\t'}, {' ', ' '}}), 0, kMostIndent);
  return *(space_ = add({{}, {literal(U" ")}, {repeat(literal(U"\n"), 1, 3), indent}}));
}

std::vector<bool> Rules::rules_that_end() const {
  // For each sequence, its rule and the number of its items that are not yet known to end.
  std::vector<std::pair<int, int>> sequences;
  std::vector<std::vector<int>> users(rules_.size());  // For each rule, the sequences that use it.
  std::vector<int> open;
  for (int rule = 0; rule < std::ssize(rules_); ++rule) {
    for (const Sequence& sequence : rules_[rule]) {
      for (const Item& item : sequence) {
        if (needs_rule(item)) users[item.rule].push_back(static_cast<int>(sequences.size()));
      }
      if (sequences.emplace_back(rule, std::ranges::count_if(sequence, needs_rule)).second == 0)
        open.push_back(rule);
    }
  }
  std::vector<bool> ends(rules_.size());
  while (!open.empty()) {
    const int rule = open.back();
    open.pop_back();
    if (ends[rule]) continue;
    ends[rule] = true;
    for (const int user : users[rule]) {
      if (--sequences[user].second == 0) open.push_back(sequences[user].first);
    }
  }
  return ends;
}

std::string Rules::ebnf(const Item& root) const {
  const std::vector<bool> ends = rules_that_end();
  const auto is_stuck = [&](const Item& item) { return item.rule >= 0 && !ends[item.rule]; };
  if (is_stuck(root)) return {};
  std::vector<bool> written(rules_.size());
  std::vector<int> open;
  const auto write = [&](const Sequence& sequence) {
    std::string text;
    for (const Item& item : sequence) {
      if (is_stuck(item)) continue;
      if (item.rule >= 0) open.push_back(item.rule);
      text += " " + notation_of(item);
    }
    return text.empty() ? " \"\"" : text;
  };
  std::string text = "root ::=" + write({root});
  while (!open.empty()) {
    const int rule = open.back();
    open.pop_back();
    if (written[rule]) continue;
    written[rule] = true;
    std::string separator = std::format("\nr{} ::=", rule);
    for (const Sequence& sequence : rules_[rule]) {
      if (std::ranges::none_of(sequence, [&](const Item& item) { return item.least > 0 && is_stuck(item); }))
        text += std::exchange(separator, " |") + write(sequence);
    }
  }
  return text;
}

}  // namespace millrace::grammar
