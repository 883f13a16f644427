#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "schedule/prefix_cache.h"
#include "schedule/saving.h"

namespace millrace::schedule {

// Opens, caches and releases sequences, and counts the KV that they hold on each stage.
class Sequences {
 public:
  Sequences(Ledger& ledger, Saving& saving) : ledger_(ledger), saving_(saving) {}

  [[nodiscard]] std::map<SequenceId, Sequence>& all() { return sequences_; }
  [[nodiscard]] Sequence* find(SequenceId id) const;
  [[nodiscard]] const PrefixCache& prefixes() const { return prefixes_; }

  // open() and take_over() each give the request a sequence whose first `shared_tokens` are already in KV.
  // The stages must have room.
  void open(Request& request, std::vector<Node*> nodes, Sequence* parent, int shared_tokens);
  void take_over(Request& request, Sequence& cached, int shared_tokens);
  // Gives the request a sequence that begins with these stored segments. It goes on once on() has heard from
  // all of its stages.
  void restore(Request& request, std::vector<Node*> nodes, std::vector<Segment> segments);
  void on(const Restored& event);

  bool grow(Sequence& sequence, int tokens);
  void offer_prefix(const Sequence& sequence, int tokens);
  // Whether passes are still in flight that will let this request go on from an interrupted prompt.
  [[nodiscard]] bool is_finishing_prefix_of(const Request& request) const;
  void set_phase(Sequence& sequence, Sequence::Phase phase);
  void set_parked(Sequence& sequence, bool parked);
  void unpin_parent(Sequence& sequence);

  void detach(Sequence& sequence, bool has_ended);
  void settle(Sequence& sequence);
  void restart(Sequence& sequence);  // Puts the sequence's request back in the queue.
  // Restarts the sequence as soon as that loses none of its work.
  void move(Sequence& sequence);
  void release(Sequence& sequence, bool abandoned);
  // Gives up the sequences that `is_lost` picks, which must include the parent of each one that is a fork.
  void abandon(const std::function<bool(const Sequence&)>& is_lost);

  void rebuild_lanes();
  void audit() const;

 private:
  struct Prefix {
    std::string group;
    std::vector<Token> tokens;
  };

  void offer(const Sequence& sequence, const std::string& group, std::span<const Token> tokens);
  Sequence& create(std::vector<Node*> nodes);
  void begin(Request& request, Sequence& sequence, int shared_tokens);
  void start_prefilling(Sequence& sequence);
  [[nodiscard]] int reusable_tokens(const Sequence& sequence) const;
  void plan_snapshots(Sequence& sequence) const;
  void place(Sequence& sequence);
  void evict(const Node& node, const std::function<bool()>& enough);
  void count(const Sequence& sequence, int sign);

  Ledger& ledger_;
  Saving& saving_;
  std::map<SequenceId, Sequence> sequences_;
  // An index of `sequences_`, for the fast look-up that every token needs.
  std::unordered_map<SequenceId, Sequence*> by_id_;
  std::map<std::uint64_t, Sequence*> cached_;  // The cached sequences, the least recently used first.
  PrefixCache prefixes_;
  // A model that needs snapshots cannot go back from the end of an interrupted prompt. So what was sent of
  // the prompt is offered only once its passes are back, and waits here until then.
  std::map<SequenceId, Prefix> interrupted_;
  SequenceId last_sequence_ = 0;
};

}  // namespace millrace::schedule
