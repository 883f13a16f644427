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

  // Returns a few of the longest matches in whole blocks, the newest sequence first.
  [[nodiscard]] std::vector<Match> find(const std::string& group, std::span<const Token> tokens) const;

  // Records that the sequence can be forked after `tokens` tokens, in a model that needs snapshots. Does
  // nothing unless add() has been given that many tokens.
  void add_fork_point(SequenceId sequence, int tokens);
  // Returns a few of the longest matches that end at a fork point, the longest first.
  [[nodiscard]] std::vector<Match> find_fork_points(const std::string& group,
                                                    std::span<const Token> tokens) const;

 private:
  struct CachedPrefix {
    std::string group;
    std::vector<Token> tokens;
    std::vector<std::uint64_t> hashes;  // hashes[i] covers the first i + 1 blocks.
    std::set<int> fork_points;
  };

  std::map<SequenceId, CachedPrefix> entries_;
  std::set<std::pair<std::uint64_t, SequenceId>> index_;
};

}  // namespace millrace::schedule
