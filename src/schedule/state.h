#pragma once

#include <deque>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "schedule/batch_sizer.h"
#include "schedule/guesses.h"
#include "schedule/network.h"
#include "schedule/prefix_cache.h"
#include "schedule/repeats.h"
#include "schedule/request_queue.h"
#include "schedule/scheduler.h"

// The inside of a Scheduler. scheduler.cpp takes its events, sequences.cpp opens and closes sequences and
// counts their KV, giving_way.cpp parks those that must wait, batches.cpp fills batches, and drafts.cpp adds
// guesses to them.
namespace millrace::schedule {

struct Sequence;

// The older request is preempted last. Batch work counts as younger than all other.
struct Request : Standing {
  RequestId id = 0;
  std::vector<Token> tokens;  // Empty if only counted.
  int prompt_length = 0;
  int length = 0;  // With the tokens emitted.
  int max_length = 0;
  std::vector<Token> stop_tokens;
  bool lockstep = false;
  std::optional<std::string> cache_group;
  int cached_tokens = 0;
  int undrafted = 0;  // Tokens since the last pass with drafts.
  RepeatFinder repeats;
  Guesses guesses;
  int ordered_at = 0;  // Its length when the draft model was last asked.
  bool drafter_failed = false;
  Sequence* sequence = nullptr;  // Null while it waits.
  std::shared_ptr<const Route> route;
};

// A pass that has not come back.
struct PendingPass {
  int position = 0;
  int count = 0;               // Without drafts.
  std::optional<Token> guess;  // Its first token, if the request did not have it yet.
  std::vector<Token> drafts;
  int guesses = 0;
  bool samples = false;
  bool may_chain = false;  // It was made from the guesses that the request has now.
  int run_ahead = 0;
  bool slice = false;
  int weight = 0;  // Its part of a batch, in kBatchWeight.
};

inline constexpr int kBatchWeight = 1 << 16;

struct Sequence {
  enum class Phase {
    kPrefilling,  // Part of its prompt has not been sent.
    kPrefilled,   // The last slice is in flight.
    kDecoding,
    kLeaving,  // It has no request, but passes in flight or forks that have not started.
    kCached,
  };

  SequenceId id = 0;
  Request* request = nullptr;
  Phase phase = Phase::kPrefilling;
  std::shared_ptr<const Route> route;
  std::vector<Node*> nodes;
  std::vector<Resource*> branches;  // Those of its route that only part of its pipeline's flow passes.
  int lane = 0;
  int most_tokens = 0;          // In one pass.
  double shortcut_s = 0;        // What running ahead saves on each token.
  int blocks = 0;               // On each of its stages.
  int sent = 0;                 // Of the prompt.
  int computed = 0;             // Tokens whose KV is known to be on every stage.
  int slice = 0;                // Its part of the next batch.
  bool opened = false;          // For its present request.
  bool taken_over = false;      // Its stages know it from an earlier one.
  bool awaits_guesses = false;  // Its next pass waits for the draft model.
  bool parked = false;
  std::deque<PendingPass> pending_passes;
  Sequence* parent = nullptr;  // Until its first pass is back.
  int forks = 0;               // Sequences whose `parent` it is.
  std::uint64_t cached_at = 0;
  // For a model that needs snapshots.
  Snapshots snapshots{};  // Each is taken by the pass that holds its position.
  bool overshot =
      false;  // Its stages have run rejected drafts, and must go back to the snapshot before them.
};

// The work of one pipeline.
struct Lane {
  explicit Lane(const Pipeline& pipeline) : sizer(pipeline) {}

  BatchSizer sizer;
  std::shared_ptr<const BatchSizes> sizes = std::make_shared<BatchSizes>();
  std::deque<Sequence*> prefilling;
  std::deque<Sequence*> ready;                 // For their next decode.
  std::map<std::uint64_t, Sequence*> stalled;  // For want of a block; by arrival.
  std::deque<Sequence*> parked;                // In neither of the first two, nor in the sums below.
  bool has_changed = true;                     // Since its sizes were chosen.
  int decoding = 0;
  int decoding_batch = 0;    // Of those, the batch work,
  int batch_tokens = 0;      // which may have so many tokens in a loop.
  std::int64_t context = 0;  // Summed over the decoding sequences.
  std::int64_t weight = 0;   // Of the passes in flight.
  int slices = 0;            // In flight.
  int spare_tokens = 0;      // Of the next batch's slice, that no prompt claims.
  double peak_pending = 0;   // The most prompt tokens that have been pending since the last admission.
  double kv_room = 1;        // Over the last few admissions; below 1 as KV runs out.
};

class Scheduler::State {
 public:
  explicit State(Options chosen) : options(chosen) { lanes.emplace_back(network.pipelines()[0]); }

  // scheduler.cpp
  void on(Submit& event);
  void on(const Cancel& event);
  void on(const PassDone& event);
  void on(SetTopology& event);
  void on(const StageReset& event);
  void on(const StageSpeed& event);
  void take_tokens(Sequence& sequence, const PendingPass& pending, const PassDone& done);
  void finish(Request& request, Ending ending);
  void rebuild_lanes();
  void audit() const;

  // sequences.cpp
  void enqueue(Request& request);
  bool admit();
  bool admit(Request& request);
  void open(Request& request, std::vector<Node*> nodes, Sequence* parent, int shared_tokens);
  bool take_over(Request& request, const PrefixCache::Match& match);
  void begin(Request& request, Sequence& sequence, int shared_tokens);
  void plan_snapshots(Sequence& sequence) const;
  void offer_prefix(const Sequence& sequence, int tokens);
  void place(Sequence& sequence);
  void evict(const Node& node, const std::function<bool()>& enough);
  bool grow(Sequence& sequence, int tokens);
  void relieve(Lane& lane);
  void restart(Sequence& sequence);
  void detach(Sequence& sequence);
  void set_phase(Sequence& sequence, Sequence::Phase phase);
  void count(const Sequence& sequence, int sign);
  void unpin_parent(Sequence& sequence);
  void settle(Sequence& sequence);
  void release(Sequence& sequence, bool abandoned);
  void abandon(const std::function<bool(const Node&)>& lost);

  // giving_way.cpp
  void expect_more_like(Lane& lane, const Request& request, int prompt_tokens);
  int batch_allowance(Lane& lane);
  [[nodiscard]] const Sequence* prompt_in_flood(const Lane& lane) const;
  [[nodiscard]] int flood_allowance(const Lane& lane) const;
  void set_parked(Sequence& sequence, bool parked);
  void give_way(Lane& lane);
  bool preempt_for(const Request& request, const std::function<bool(const Node*)>& is_short);

  // batches.cpp
  void dispatch();
  void choose_sizes(Lane& lane, double share);
  void allot(Lane& lane);
  [[nodiscard]] bool has_time(const Link& link, const Request& request) const;
  bool send_batch(Lane& lane);
  bool add_decode(Lane& lane, Sequence& sequence, int spare_tokens);
  void add_pass(Sequence& sequence, PendingPass pending);
  void send(Lane& lane);

  // drafts.cpp
  enum class Drafting { kOff, kOn, kAwaited };
  void on(const Drafted& event);
  [[nodiscard]] bool may_guess(const Lane& lane, const Request& request) const;
  [[nodiscard]] bool may_draft(const Lane& lane, const Request& request) const;
  [[nodiscard]] double draft_cost(const Lane& lane) const;
  [[nodiscard]] bool chains(const Lane& lane) const;
  [[nodiscard]] int guesses_worth_making(const Lane& lane, const Sequence& sequence) const;
  void order_guesses(Request& request, int count);
  std::vector<Token> take_drafts(const Lane& lane, Sequence& sequence, int first, int most);
  Drafting add_drafts(const Lane& lane, Sequence& sequence, PendingPass& pending, int spare_tokens);
  bool chain(Sequence& sequence);
  void chain_drafts();

  Options options;
  bool needs_snapshots = false;
  int context = 0;
  Network network;
  std::vector<Lane> lanes;  // One for each of the network's pipelines.
  std::map<RequestId, Request> requests;
  std::map<SequenceId, Sequence> sequences;
  std::unordered_map<SequenceId, Sequence*> by_id;  // The same, for the look-up that every token needs.
  RequestQueue waiting;                             // Without those that no route could hold.
  double usual_first_token_s = 0;                   // Of recent interactive requests, had each been alone.
  double vigilant_s = 0;  // How much more batch work is done in the expectation of another.
  double flooded_s = 0;   // Likewise after a request that faced a flood,
  int flood_tokens = 0;   // whose batches are meanwhile of this size.
  std::map<std::uint64_t, Sequence*> cached;  // The least recently used first.
  PrefixCache prefixes;
  RepeatOdds odds;
  DrafterRecord drafter_record;
  Counters counters;
  std::uint64_t stamps = 0;
  SequenceId last_sequence = 0;
  std::vector<Action> actions;
  std::vector<Pass> batch;  // Being filled, and whose sequences those are.
  std::vector<Sequence*> batch_sequences;
};

}  // namespace millrace::schedule
