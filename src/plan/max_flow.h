#pragma once

#include <cstdint>
#include <vector>

namespace millrace::plan {

// Dinic's algorithm. Capacities are integers, so the flow is exact and the cut is exactly saturated.
class MaxFlow {
 public:
  using Amount = std::int64_t;

  explicit MaxFlow(int vertices) : outgoing_(vertices) {}

  // Returns the arc's index; they count from zero.
  int add_arc(int from, int to, Amount capacity);
  // Sends flow along an arc before solve(). The caller keeps it within capacity and conserved at every
  // vertex.
  void push(int arc, Amount amount);
  // Raises the flow to a maximum and returns how much it added.
  Amount solve(int source, int sink);

  [[nodiscard]] Amount flow(int arc) const { return halves_[2 * arc + 1].room; }
  [[nodiscard]] Amount room(int arc) const { return halves_[2 * arc].room; }
  // After solve(): whether the arc crosses the minimum cut that lies nearest the source.
  [[nodiscard]] bool in_min_cut(int arc) const;

 private:
  // One direction of an arc in the residual graph.
  struct Half {
    int to;
    Amount room;
  };

  bool find_levels(int source, int sink);
  Amount augment(int vertex, int sink, Amount limit);

  std::vector<Half> halves_;  // Each arc, then its reverse.
  std::vector<std::vector<int>> outgoing_;
  std::vector<int> level_;
  std::vector<std::size_t> next_;
};

}  // namespace millrace::plan
