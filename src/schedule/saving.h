#pragma once

#include <map>

#include "schedule/ledger.h"

namespace millrace::schedule {

// The scheduler's side of the store of conversations. It tells stages what to save, finds what a request can
// restore, and judges whether that is quicker than computing.
class Saving {
 public:
  Saving(Ledger& ledger, StoreView store) : ledger_(ledger), store_(std::move(store)) {}

  [[nodiscard]] bool saves(const Sequence& sequence) const;

  // Call these when a sequence gets its request, for each of its passes, just before it loses its request,
  // and when its last pass is back. `reusable_tokens` is where the sequence can then be resumed, or 0 if that
  // is not known.
  void begin(Sequence& sequence);
  void add_saves(Sequence& sequence, const PendingPass& pending, Pass& pass);
  void stop(Sequence& sequence, int reusable_tokens, bool has_ended);
  void send_last_saves(const Sequence& sequence);

  void on(const Saved& event);
  void abandon(SequenceId sequence);
  void forget_lost_stages();
  [[nodiscard]] bool is_saving(SequenceId sequence) const { return last_saves_.contains(sequence); }
  [[nodiscard]] bool is_saving_on(StageId stage) const;
  // Whether saves are under way that will let the request restore more than `tokens`.
  [[nodiscard]] bool is_saving_prefix_of(Request& request, int tokens) const;

  // The segments that make up the longest stored prefix of the request, short of its last token.
  [[nodiscard]] std::vector<Segment> find(Request& request) const;
  // Whether restoring the segments on these stages is quicker than computing them from token `from` on.
  [[nodiscard]] bool pays(std::span<const Segment> segments, const std::vector<Node*>& nodes, int from) const;
  // Whether the stage's own store has the segment.
  [[nodiscard]] bool is_near(const Segment& segment, const Node& node) const;
  void restore(Sequence& sequence, std::vector<Segment> segments);

  // The names of the request's whole segments, and of the checkpoints that it is likely to need again.
  [[nodiscard]] std::vector<SegmentName> names_of(Request& request) const;

 private:
  // What a sequence that has stopped has yet to save.
  struct LastSaves {
    Save order;
    bool is_sent = false;
    std::vector<StageId> awaited;
    Segment furthest;
    Keep keep;
  };

  [[nodiscard]] const SavingOptions& options() const { return ledger_.options.saving; }
  [[nodiscard]] bool is_stored(const Request& request) const;
  [[nodiscard]] bool has(const Segment& segment) const;
  SegmentChain& chain_of(Request& request) const;
  [[nodiscard]] int whole_segments_held(Request& request, int most_tokens) const;
  [[nodiscard]] std::optional<Segment> checkpoint_after(Request& request, int whole_segments,
                                                        int most_tokens) const;
  [[nodiscard]] int checkpoint_interval(const Sequence& sequence, bool in_prompt) const;
  void add_segments(Sequence& sequence, int end, std::vector<Segment>& saves) const;
  void add_checkpoint(Sequence& sequence, int end, std::vector<Segment>& saves) const;

  Ledger& ledger_;
  StoreView store_;
  std::map<SequenceId, LastSaves> last_saves_;
};

}  // namespace millrace::schedule
