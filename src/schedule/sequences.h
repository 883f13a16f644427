#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "schedule/books.h"
#include "schedule/prefix_cache.h"

namespace millrace::schedule {

// Opens, caches and releases sequences, and counts the KV that they hold on each stage.
class Sequences {
 public:
  explicit Sequences(Books& books) : books_(books) {}

  [[nodiscard]] std::map<SequenceId, Sequence>& all() { return sequences_; }
  [[nodiscard]] Sequence* find(SequenceId id) const;
  [[nodiscard]] const PrefixCache& prefixes() const { return prefixes_; }

  // Each gives the request a sequence whose first `shared_tokens` are there already. The stages must have
  // room.
  void open(Request& request, std::vector<Node*> nodes, Sequence* parent, int shared_tokens);
  void take_over(Request& request, Sequence& cached, int shared_tokens);

  bool grow(Sequence& sequence, int tokens);
  void offer_prefix(const Sequence& sequence, int tokens);
  void set_phase(Sequence& sequence, Sequence::Phase phase);
  void set_parked(Sequence& sequence, bool parked);
  void unpin_parent(Sequence& sequence);

  void detach(Sequence& sequence);
  void settle(Sequence& sequence);
  void restart(Sequence& sequence);  // Its request waits again.
  void release(Sequence& sequence, bool abandoned);
  void abandon(const std::function<bool(const Node&)>& lost);

  void rebuild_lanes();
  void audit() const;

 private:
  void begin(Request& request, Sequence& sequence, int shared_tokens);
  void plan_snapshots(Sequence& sequence) const;
  void place(Sequence& sequence);
  void evict(const Node& node, const std::function<bool()>& enough);
  void count(const Sequence& sequence, int sign);

  Books& books_;
  std::map<SequenceId, Sequence> sequences_;
  std::unordered_map<SequenceId, Sequence*> by_id_;  // The same, for the look-up that every token needs.
  std::map<std::uint64_t, Sequence*> cached_;        // The least recently used first.
  PrefixCache prefixes_;
  SequenceId last_sequence_ = 0;
};

}  // namespace millrace::schedule
