#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "schedule/messages.h"

namespace millrace::schedule {

// Finds the sequences whose KV begins with the same tokens as a prompt, among those of its group.
class PrefixCache {
 public:
  struct Match {
    SequenceId sequence = 0;
    int tokens = 0;
  };

  // `tokens` are those whose KV every stage holds. A later call for the same sequence extends them.
  void add(SequenceId sequence, const std::string& group, std::span<const Token> tokens);
  void remove(SequenceId sequence);
  [[nodiscard]] bool contains(SequenceId sequence) const { return entries_.contains(sequence); }

  // A few of the longest matches in whole blocks, the newest first.
  [[nodiscard]] std::vector<Match> find(const std::string& group, std::span<const Token> tokens) const;

  // For a model that needs snapshots: the sequence can be forked at this length, if add() has given that
  // many.
  void add_fork_point(SequenceId sequence, int tokens);
  // A few of the longest matches that end at such a point, the longest first.
  [[nodiscard]] std::vector<Match> find_fork_points(const std::string& group,
                                                    std::span<const Token> tokens) const;

 private:
  struct Entry {
    std::string group;
    std::vector<Token> tokens;
    std::vector<std::uint64_t> hashes;  // Each covers one more block.
    std::set<int> fork_points;
  };

  std::map<SequenceId, Entry> entries_;
  std::set<std::pair<std::uint64_t, SequenceId>> index_;
};

}  // namespace millrace::schedule
