#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "schedule/messages.h"

namespace millrace::schedule {

// Finds the sequences whose KV begins with the same whole blocks as a prompt.
class PrefixCache {
 public:
  struct Match {
    SequenceId sequence = 0;
    int tokens = 0;
  };

  // `tokens` are those whose KV every stage holds. A later call for the same sequence extends them.
  void add(SequenceId sequence, std::span<const Token> tokens);
  void remove(SequenceId sequence);
  [[nodiscard]] bool contains(SequenceId sequence) const { return entries_.contains(sequence); }

  // A few of the longest matches, the newest first.
  [[nodiscard]] std::vector<Match> find(std::span<const Token> tokens) const;

 private:
  struct Entry {
    std::vector<Token> tokens;
    std::vector<std::uint64_t> hashes;  // Each covers one more block.
  };

  std::map<SequenceId, Entry> entries_;
  std::set<std::pair<std::uint64_t, SequenceId>> index_;
};

}  // namespace millrace::schedule
