#include "plan/max_flow.h"

#include <algorithm>
#include <limits>

namespace millrace::plan {

int MaxFlow::add_arc(int from, int to, Amount capacity) {
  const int half = static_cast<int>(halves_.size());
  outgoing_[from].push_back(half);
  outgoing_[to].push_back(half + 1);
  halves_.push_back({to, capacity});
  halves_.push_back({from, 0});
  return half / 2;
}

void MaxFlow::push(int arc, Amount amount) {
  halves_[2 * arc].room -= amount;
  halves_[2 * arc + 1].room += amount;
}

MaxFlow::Amount MaxFlow::solve(int source, int sink) {
  Amount added = 0;
  while (find_levels(source, sink)) {
    next_.assign(outgoing_.size(), 0);
    while (const Amount amount = augment(source, sink, std::numeric_limits<Amount>::max())) added += amount;
  }
  return added;
}

bool MaxFlow::in_min_cut(int arc) const {
  return level_[halves_[2 * arc + 1].to] >= 0 && level_[halves_[2 * arc].to] < 0;
}

bool MaxFlow::find_levels(int source, int sink) {
  level_.assign(outgoing_.size(), -1);
  level_[source] = 0;
  std::vector<int> queue = {source};
  for (std::size_t i = 0; i < queue.size(); ++i) {
    for (const int half : outgoing_[queue[i]]) {
      const auto [to, room] = halves_[half];
      if (room == 0 || level_[to] >= 0) continue;
      level_[to] = level_[queue[i]] + 1;
      queue.push_back(to);
    }
  }
  return level_[sink] >= 0;
}

MaxFlow::Amount MaxFlow::augment(int vertex, int sink, Amount limit) {
  if (vertex == sink) return limit;
  for (std::size_t& i = next_[vertex]; i < outgoing_[vertex].size(); ++i) {
    const int half = outgoing_[vertex][i];
    const auto [to, room] = halves_[half];
    if (room == 0 || level_[to] != level_[vertex] + 1) continue;
    if (const Amount amount = augment(to, sink, std::min(limit, room))) {
      halves_[half].room -= amount;
      halves_[half ^ 1].room += amount;
      return amount;
    }
  }
  return 0;
}

}  // namespace millrace::plan
