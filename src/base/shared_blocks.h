#pragma once

#include <array>
#include <memory>
#include <set>
#include <vector>

namespace millrace {

// The leading KV blocks that a sequence shares with its forks and its parent. A shared block is counted once,
// however many sequences hold it.
class SharedBlocks {
 public:
  struct Count {
    int used = 0;    // The blocks that a sequence in use holds.
    int cached = 0;  // The blocks that only cached sequences hold.
  };

  [[nodiscard]] int size() const { return shares_.empty() ? 0 : shares_.back().end; }

  // Starts to count this sequence as a holder, or with a `sign` of -1 stops. Returns how the totals change.
  Count count(int sign, bool is_cached = false) const;

  // These two may be called only while the sequence is not counted.
  // Makes the first `blocks` blocks shared, and returns what a fork holds of them.
  SharedBlocks fork(int blocks);
  void cut_to(int blocks);

 private:
  // Consecutive blocks that one sequence computed. Each holder has them from `begin` to an end of its own.
  struct Run {
    int begin = 0;
    std::array<std::multiset<int>, 2> ends;  // Of the holders that are in use, and of the cached ones.

    [[nodiscard]] Count count() const;
  };
  struct Share {
    std::shared_ptr<Run> run;
    int end = 0;
  };

  std::vector<Share> shares_;
};

}  // namespace millrace
