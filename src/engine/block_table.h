#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"

namespace millrace::engine {

inline int blocks_for(int tokens) { return (tokens + kKvBlockTokens - 1) / kKvBlockTokens; }

// Which KV blocks each sequence has. Used blocks are reused before fresh ones, and fresh ones go out in
// order, so the memory ever touched is the most that was in use at once.
class BlockTable {
 public:
  struct Sequence {
    int length = 0;
    int layer = 0;
    std::vector<std::int32_t> blocks;
  };
  struct Copy {
    int from;
    int to;
  };

  explicit BlockTable(int blocks) : capacity_(blocks) {}

  [[nodiscard]] int free_blocks() const;
  [[nodiscard]] const Sequence* find(SequenceId id) const;
  [[nodiscard]] int blocks_needed(const Entry& entry) const;

  // Makes the entry's tokens the end of its sequence; the blocks must be free. If that means writing in a
  // shared block, the caller makes the returned copy first.
  std::optional<Copy> write(const Entry& entry);
  void release(SequenceId id);
  void fork(SequenceId child, const Sequence& parent, int tokens);

 private:
  [[nodiscard]] bool starts_in_shared_block(const Sequence& sequence, int position) const;
  int take();
  void keep_only(Sequence& sequence, int blocks);

  int capacity_;
  std::vector<int> users_;  // Of each block handed out so far.
  std::vector<int> returned_;
  std::unordered_map<SequenceId, Sequence> sequences_;
};

}  // namespace millrace::engine
