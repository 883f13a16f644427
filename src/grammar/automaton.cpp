#include "grammar/automaton.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "base/budget.h"

namespace millrace::grammar {
namespace {

constexpr std::size_t kMaxStates = 50'000;
constexpr int kNowhere = -1;

void add_edge(Automaton::State& state, char32_t low, char32_t high, int to) {
  if (!state.edges.empty() && state.edges.back().to == to && state.edges.back().high + 1 == low) {
    state.edges.back().high = high;
  } else {
    state.edges.push_back({low, high, to});
  }
}

// Calls visit(low, high) for each run of characters within which no edge begins or ends.
template <typename Visit>
void for_each_run(const std::vector<Automaton::Edge>& edges, const Visit& visit) {
  std::set<char32_t> borders;
  for (const Automaton::Edge& edge : edges) borders.insert({edge.low, static_cast<char32_t>(edge.high + 1)});
  for (auto low = borders.begin(); low != borders.end() && std::next(low) != borders.end(); ++low) {
    Budget::check();
    visit(*low, *std::next(low) - 1);
  }
}

int after(const Automaton& automaton, int state, char32_t c) {
  if (state == kNowhere) return kNowhere;
  const auto& edges = automaton.states[state].edges;
  const auto edge = std::ranges::lower_bound(edges, c, {}, &Automaton::Edge::high);
  return edge != edges.end() && edge->low <= c ? edge->to : kNowhere;
}

int start_of(const Automaton& automaton) { return automaton.states.empty() ? kNowhere : 0; }

Automaton combined(const Automaton& a, const Automaton& b, bool (*keeps)(bool in_a, bool in_b)) {
  using Pair = std::pair<int, int>;
  return Automaton::build(
      Pair(start_of(a), start_of(b)), [&](Pair pair, Automaton::State& state, const auto& number_of) {
        const Automaton::State none;
        const Automaton::State& of_a = pair.first == kNowhere ? none : a.states[pair.first];
        const Automaton::State& of_b = pair.second == kNowhere ? none : b.states[pair.second];
        state.ends = keeps(of_a.ends, of_b.ends);
        std::vector<Automaton::Edge> edges = of_a.edges;
        edges.insert(edges.end(), of_b.edges.begin(), of_b.edges.end());
        for_each_run(edges, [&](char32_t low, char32_t high) {
          const Pair next(after(a, pair.first, low), after(b, pair.second, low));
          const bool in_a = next.first != kNowhere;
          const bool in_b = next.second != kNowhere;
          if (keeps(in_a, in_b) || keeps(in_a, false)) add_edge(state, low, high, number_of(next));
        });
      });
}

// Adds a path to `end` for each of `words`, and returns the state at which they all start.
int add_words(Network& network, const std::vector<std::u32string>& words, int end) {
  const int start = network.add();
  for (const std::u32string& word : words) {
    int last = start;
    for (const char32_t c : word) {
      const int next = network.add();
      network.take(std::exchange(last, next), {{c, c}}, next);
    }
    network.skip(last, end);
  }
  return start;
}

}  // namespace

void Automaton::check_size(std::size_t states) {
  Budget::check();
  if (states > kMaxStates) throw InputError("it needs more than {} states to follow", kMaxStates);
}

Automaton Automaton::of_length(int least, int most) {
  return build(0, [&](int length, State& state, const auto& number_of) {
    state.ends = length >= least;
    if (length != most)
      state.edges = {
          {0, kLastCharacter, number_of(most == kUnbounded ? std::min(length + 1, least) : length + 1)}};
  });
}

Automaton Automaton::of_words(const std::vector<std::u32string>& words) {
  Network network;
  const int end = network.add();
  network.skip(end, Network::kAnything, Network::When::kAtEnd);
  return network.automaton(add_words(network, words, end));
}

Automaton Automaton::without(const std::vector<std::u32string>& words) {
  Network network;
  const int start = add_words(network, words, Network::kAnything);
  network.take(start, all_but({}), start);
  return of_length(0, kUnbounded) - network.automaton(start);
}

bool Automaton::holds(std::u32string_view text) const {
  int state = start_of(*this);
  for (const char32_t c : text) state = after(*this, state, c);
  return state != kNowhere && states[state].ends;
}

Automaton Automaton::trimmed() const {
  std::vector<std::vector<int>> sources(states.size());
  std::vector<int> open;
  for (int state = 0; state < std::ssize(states); ++state) {
    for (const Edge& edge : states[state].edges) sources[edge.to].push_back(state);
    if (states[state].ends) open.push_back(state);
  }
  std::vector<int> numbers(states.size(), kNowhere);
  while (!open.empty()) {
    const int state = open.back();
    open.pop_back();
    if (std::exchange(numbers[state], 0) == kNowhere)
      open.insert(open.end(), sources[state].begin(), sources[state].end());
  }
  int count = 0;
  for (int& number : numbers) number = number == kNowhere ? kNowhere : count++;
  Automaton live;
  for (int state = 0; state < std::ssize(states); ++state) {
    if (numbers[state] == kNowhere) continue;
    State& kept = live.states.emplace_back(State{.ends = states[state].ends});
    for (const Edge& edge : states[state].edges) {
      if (numbers[edge.to] != kNowhere) add_edge(kept, edge.low, edge.high, numbers[edge.to]);
    }
  }
  return live;
}

Automaton operator&(const Automaton& a, const Automaton& b) {
  return combined(a, b, [](bool in_a, bool in_b) { return in_a && in_b; });
}

Automaton operator|(const Automaton& a, const Automaton& b) {
  return combined(a, b, [](bool in_a, bool in_b) { return in_a || in_b; });
}

Automaton operator-(const Automaton& a, const Automaton& b) {
  return combined(a, b, [](bool in_a, bool in_b) { return in_a && !in_b; });
}

Network::Network() : nodes_(1) { take(kAnything, all_but({}), kAnything); }

int Network::add() {
  Automaton::check_size(nodes_.size() / 4);
  nodes_.emplace_back();
  return static_cast<int>(nodes_.size()) - 1;
}

int Network::add(const Automaton& automaton) {
  const int start = add();
  for (std::size_t i = 1; i < automaton.states.size(); ++i) add();
  int node = start;
  for (const Automaton::State& state : automaton.states) {
    for (const Automaton::Edge& edge : state.edges) take(node, {{edge.low, edge.high}}, start + edge.to);
    if (state.ends) skip(node, kAnything, When::kAtEnd);
    ++node;
  }
  return start;
}

void Network::take(int from, const Characters& characters, int to) {
  for (const auto& [low, high] : characters) nodes_[from].edges.push_back({low, high, to});
}

void Network::skip(int from, int to, When when) { nodes_[from].skips.emplace_back(to, when); }

std::vector<int> Network::closure(std::vector<int> from, bool at_start, bool at_end) const {
  std::unordered_set<int> seen;
  while (!from.empty()) {
    const int node = from.back();
    from.pop_back();
    if (node == kAnything) return {kAnything};
    if (!seen.insert(node).second) continue;
    for (const auto& [to, when] : nodes_[node].skips) {
      if (when == When::kAlways || (when == When::kAtEnd ? at_end : (when == When::kAtStart) == at_start))
        from.push_back(to);
    }
  }
  std::vector<int> sorted(seen.begin(), seen.end());
  std::ranges::sort(sorted);
  return sorted;
}

Automaton Network::automaton(int start, bool at_start) const {
  using Key = std::pair<std::vector<int>, bool>;
  const Key first(closure({start}, at_start, false), at_start);
  return Automaton::build(first, [&](const Key& key, Automaton::State& state, const auto& number_of) {
    state.ends = closure(key.first, key.second, true) == std::vector{kAnything};
    std::vector<Automaton::Edge> edges;
    for (const int node : key.first)
      edges.insert(edges.end(), nodes_[node].edges.begin(), nodes_[node].edges.end());
    std::map<std::vector<int>, int> known;
    for_each_run(edges, [&](char32_t low, char32_t high) {
      std::vector<int> next;
      for (const Automaton::Edge& edge : edges) {
        if (edge.low <= low && low <= edge.high) next.push_back(edge.to);
      }
      if (next.empty()) return;
      const auto [place, is_new] = known.try_emplace(next);
      if (is_new) place->second = number_of({closure(std::move(next), false, false), false});
      add_edge(state, low, high, place->second);
    });
  });
}

}  // namespace millrace::grammar
