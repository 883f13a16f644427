#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "engine/engine.h"
#include "sample/params.h"
#include "schedule/stage_queue.h"
#include "wire/frame.h"
#include "worker/group.h"
#include "worker/save_queue.h"

namespace millrace::worker {

using schedule::StageId;

using Clock = std::function<double()>;  // In seconds.

sample::Params sampling_of(const wire::OpeningT& opening);

// A stage that is in memory: an engine with what it must know of its model, or else a whole embedding model.
struct Loaded {
  // The limits of a draft model.
  struct Drafting {
    int vocabulary = 0;  // The model may propose only tokens below this number.
    int slots = 0;       // How many conversations' KV is kept.
    bool needs_snapshots = false;
  };

  std::shared_ptr<Group> group;  // Null if the worker holds the layers alone.
  std::unique_ptr<engine::Engine> engine;
  // Gives a passage's vector or score, as llama::Embedder::run() does. It is set in place of `engine`.
  std::function<std::vector<float>(std::span<const Token> tokens, int second)> embed;
  // Set if `engine` is a whole draft model, which uses none of the members below.
  std::optional<Drafting> drafting;
  int model_layers = 0;
  int kv_blocks = 0;
  int max_batch_tokens = 0;
  bool needs_snapshots = false;
  std::function<double(std::span<const engine::BatchEntry>)> expected_s;
};

// What one run of a stage produced.
struct Run {
  std::map<StageId, wire::BatchT> batches;  // The batches to send on, by their destination.
  wire::ResultsT results;
  std::vector<wire::RequestFailedT> failures;
  std::optional<wire::Frame> answer;  // The answer to an embedding job or a draft order.

  int tokens = 0;
  int entered_tokens = 0;  // The tokens that entered at layer 0.
  double expected_s = 0;   // How long the run should take, by the worker's profile.
  double waited_s = 0;     // How long it waited for the rest of its group.
  // The shortest time that any of the run's sequences took to come back to this stage after its previous
  // pass.
  std::optional<double> away_s;
};

// Turns the batches that reach one stage into engine runs, and their output into messages. One thread owns
// it. Calls throw Error for a batch that makes no sense; the coordinator then restarts the stage's sequences.
class StageRunner {
 public:
  StageRunner(StageId id, Loaded loaded, Clock now_s);

  void receive(wire::BatchT batch);
  void release(engine::SequenceId sequence, bool abandoned);
  void shrink(int kv_blocks, int sequences);

  void receive(const wire::SaveT& save);
  [[nodiscard]] bool has_saves() const { return !saves_.is_empty(); }
  // Starts to copy out the oldest segments that are to be saved, as many as have `tokens` tokens. Returns the
  // copies that are complete.
  Saves save(int tokens);
  // Call this after any Error. The KV of the present sequences may be wrong, so none of it is saved.
  void distrust_sequences();
  // These two are as in Engine, and throw InputError if they have changed nothing.
  void reserve(engine::SequenceId sequence, int layer, std::span<const Token> tokens);
  void copy_in(engine::SequenceId sequence, const Segment& segment, const SegmentBytes& bytes) const;

  // Returns the output of the oldest run, starting one first if none is under way. If the engine can work
  // ahead, as on a GPU, a second run is also started, and is left running for the next call. Returns nothing
  // if no run could start: the queue is empty, or the next run needs KV blocks that have yet to be released.
  std::optional<Run> run(const std::map<StageId, int>& activation_bits);
  [[nodiscard]] bool awaits_blocks() const { return !next_run_.empty() && started_.empty(); }
  [[nodiscard]] bool is_running() const { return !started_.empty(); }
  // Whether a client is waiting for any of the work here, which is so unless all of it is batch work.
  [[nodiscard]] bool is_awaited() const;
  [[nodiscard]] bool has_work() const { return !queue_.empty() || !next_run_.empty() || is_running(); }
  void drop_next_run() { next_run_.clear(); }

  [[nodiscard]] int used_blocks() const { return loaded_.kv_blocks - loaded_.engine->free_blocks(); }
  [[nodiscard]] bool has_lost_its_group() const { return loaded_.group && loaded_.group->is_broken(); }
  // Hands the loaded stage back, with every sequence released.
  Loaded retire() &&;

 private:
  // What the stage remembers of a sequence between its passes.
  struct Sequence {
    std::uint64_t request = 0;
    int entry_layer = 0;
    StageId first = 0;
    StageId next = schedule::kCoordinator;
    int received = 0;  // The position at which the latest pass to arrive ends.
    // Counts the passes that start with a real token. A pass that starts with a draft token is dropped if
    // this count has risen since it arrived.
    int era = 0;
    bool is_batch = false;
    bool is_distrusted = false;
    std::optional<double> left_s;
    std::optional<double> away_s;
    // Only the last stage of a route uses the members from here on.
    sample::Params sampling;
    std::vector<Token> stop_tokens;
    std::vector<Token> history;
    int prompt_tokens = 0;
    bool scores_prompt = false;
    std::pair<int, Token> sampled{};  // The position of the latest sampled token, and that token.
  };
  // One pass at this stage, with its input and what was sampled from it.
  struct Item {
    std::unique_ptr<wire::PassT> pass;
    std::vector<Token> tokens;
    std::shared_ptr<const std::vector<float>> message_rows;
    std::span<const float> activations;  // Part of message_rows.
    std::vector<sample::Choice> choices;
    std::vector<sample::Choice> prompt_scores;
    std::vector<wire::Weighted> guesses;
    std::vector<Segment> checkpoints;  // Those that the engine copies while the pass runs.
    std::vector<Segment> saves;        // Those that are copied afterwards.
    int era = 0;
    bool is_awaited = false;
    bool failed = false;
  };

  // A run that the engine has been given, and that run() has not returned yet.
  struct Started {
    std::vector<Item> items;
    std::vector<engine::BatchEntry> entries;
    Run run;
    bool has_ended = false;
  };

  void abandon_runs();
  void start_next(const std::map<StageId, int>& activation_bits);
  void conclude(Started& started, const engine::Engine::Outputs& outputs,
                const std::map<StageId, int>& activation_bits);
  void open(const wire::PassT& pass);
  void drop_void_passes();
  void sort_saves(Item& item) const;
  [[nodiscard]] int logit_rows(const wire::PassT& pass) const;
  void sample_row(Item& item, int row, const Logits& logits, Run& run);
  // Has the MTP layer propose draft tokens for the items, and returns the mean time that each took.
  double guess(std::span<Item> items, std::span<const engine::BatchEntry> entries);
  void report(const Item& item, double guess_s, Run& run);
  [[nodiscard]] bool is_last() const { return loaded_.engine->layers().end == loaded_.model_layers; }

  StageId id_;
  Loaded loaded_;
  Clock now_s_;
  SaveQueue saves_{*loaded_.engine};
  schedule::StageQueue<Item> queue_;
  std::ptrdiff_t awaited_in_queue_ = 0;
  std::vector<Item> next_run_;
  std::list<Started> started_;  // The oldest first.
  std::unordered_map<engine::SequenceId, Sequence> sequences_;
  // Abandoned sequences, remembered so that a first pass which arrives late is dropped. The oldest are
  // forgotten.
  std::unordered_set<engine::SequenceId> tombstones_;
  std::deque<engine::SequenceId> tombstone_order_;
};

}  // namespace millrace::worker
