#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace millrace {

using Token = std::int32_t;

// Half-open: {0, 8} is layers 0 to 7.
struct LayerRange {
  int begin = 0;
  int end = 0;

  [[nodiscard]] int size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] bool contains(int layer) const { return begin <= layer && layer < end; }
  bool operator==(const LayerRange&) const = default;
};

// The unit in which the scheduler counts KV memory: this many tokens, in every layer that a stage holds.
inline constexpr int kKvBlockTokens = 16;

inline int blocks_for(int tokens) { return (tokens + kKvBlockTokens - 1) / kKvBlockTokens; }

// The most sequences that one stage holds, running and cached together. llama.cpp is built for this many.
inline constexpr int kMaxStageSequences = 1024;

// A window or a recurrent state cannot be cut back to an earlier token, so a sequence of such a model keeps a
// snapshot of it at a few positions: where its prompt parted from an earlier one, near its prompt's end, and
// before its latest drafts.
enum SnapshotKind : std::uint8_t { kBranchSnapshot, kPromptSnapshot, kDraftSnapshot, kSnapshotKinds };
using Snapshots = std::array<int, kSnapshotKinds>;  // The position of each kind of snapshot; 0 for none.

// Combines several lambdas into one visitor for std::visit.
template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};

// What an embedding or reranking model reads at once.
struct Passage {
  std::vector<Token> tokens;
  int second = 0;  // Where the second text of a pair begins; 0 if there is none.
};

}  // namespace millrace
