#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "grammar/characters.h"

namespace millrace::grammar {

inline constexpr int kUnbounded = -1;

// A set of texts, as a deterministic automaton in which every state can reach an end. The first state is the
// start, and the empty set has none. Whatever would make too many states throws InputError.
struct Automaton {
  struct Edge {
    char32_t low;
    char32_t high;
    int to;
  };
  struct State {
    std::vector<Edge> edges;  // The edges are sorted by character.
    bool ends = false;
  };

  static Automaton of_length(int least, int most);
  static Automaton of_words(const std::vector<std::u32string>& words);
  // Returns the set of texts that contain none of `words`.
  static Automaton without(const std::vector<std::u32string>& words);

  // Builds the automaton of every state that `step` reaches from `start`. `step` returns nothing for a
  // character that may not follow.
  template <typename Key, typename Step, typename Ends>
  static Automaton explore(const Key& start, std::u32string_view alphabet, const Step& step,
                           const Ends& ends) {
    return build(start, [&](const Key& key, State& state, const auto& number_of) {
      state.ends = ends(key);
      for (const char32_t c : alphabet) {
        if (const std::optional<Key> next = step(key, c)) state.edges.push_back({c, c, number_of(*next)});
      }
    });
  }

  // Calls fill(a key, its state, a function from a key to its state's number) for each key that is reached.
  template <typename Key, typename Fill>
  static Automaton build(const Key& start, const Fill& fill) {
    std::map<Key, int> numbers;
    std::vector<const Key*> keys;
    const auto number_of = [&](const Key& key) {
      const auto [place, is_new] = numbers.try_emplace(key, static_cast<int>(keys.size()));
      if (is_new) keys.push_back(&place->first);
      return place->second;
    };
    number_of(start);
    Automaton whole;
    while (whole.states.size() < keys.size()) {
      check_size(keys.size());
      const Key& key = *keys[whole.states.size()];
      fill(key, whole.states.emplace_back(), number_of);
    }
    return whole.trimmed();
  }

  [[nodiscard]] bool holds(std::u32string_view text) const;
  [[nodiscard]] Automaton trimmed() const;
  static void check_size(std::size_t states);

  std::vector<State> states;
};

Automaton operator&(const Automaton& a, const Automaton& b);
Automaton operator|(const Automaton& a, const Automaton& b);
Automaton operator-(const Automaton& a, const Automaton& b);

// A nondeterministic automaton, which may be in several states at once and so is easier to build.
class Network {
 public:
  enum class When { kAlways, kAtStart, kPastStart, kAtEnd };
  static constexpr int kAnything = 0;  // The state after which any text will do.

  Network();
  int add();
  int add(const Automaton& automaton);  // Copies `automaton` into the network, and returns its start state.
  void take(int from, const Characters& characters, int to);
  void skip(int from, int to, When when = When::kAlways);

  // The texts that lead from `start` to kAnything.
  [[nodiscard]] Automaton automaton(int start, bool at_start = true) const;

 private:
  struct Node {
    std::vector<Automaton::Edge> edges;
    std::vector<std::pair<int, When>> skips;
  };

  [[nodiscard]] std::vector<int> closure(std::vector<int> from, bool at_start, bool at_end) const;

  std::vector<Node> nodes_;
};

}  // namespace millrace::grammar
