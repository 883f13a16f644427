#pragma once

#include "coordinator/draft_model.h"
#include "coordinator/queue_limit.h"
#include "schedule/scheduler.h"

namespace millrace::coordinator {

// Drives the scheduler: generations and workers' results go in, and its actions go out to workers and
// clients.
class Requests {
 public:
  // `wait_clock` is the model's clock for how long a request has been held up.
  Requests(const PoolContext& pool, ModelId model, const ModelSpec& spec, DraftModel* draft_model,
           std::function<double()> wait_clock);

  std::optional<GenerationId> submit(Generation generation);
  Outcome cancel(GenerationId id);
  void fail(GenerationId id, const std::string& cause, Ending ending = Ending::kUnavailable);

  // A request that is at least as long as the context that can be served now.
  struct Blocked {
    GenerationId id = 0;
    double since_s = 0;  // The reading of the wait clock when the request could last be served.
    bool is_batch = false;
  };
  std::vector<Blocked> find_blocked(int usable_context);
  void add_demand(Demand& demand) const;
  [[nodiscard]] bool is_empty() const { return active_.empty(); }

  void step(schedule::Event event);
  void receive(wire::ResultsT& results);
  void keep_open_conversations() { stores_.keep(model_, scheduler_.open_segments()); }

  [[nodiscard]] const schedule::Scheduler& scheduler() const { return scheduler_; }
  [[nodiscard]] const DraftModel* draft_model() const { return draft_model_; }
  [[nodiscard]] std::uint64_t decoded_tokens() const { return decoded_tokens_; }
  [[nodiscard]] int cached_tokens(GenerationId id) const;
  // The mean lengths of recent requests.
  [[nodiscard]] const plan::Workload& workload() const { return workload_; }

 private:
  void perform(std::vector<schedule::Action> actions, const wire::ResultT* result = nullptr);
  void take(const wire::ResultT& result);
  void send(schedule::Dispatch& dispatch);
  void order(const schedule::Draft& draft);
  void emit(const schedule::Emit& emit, const wire::ResultT& result);
  void save(const schedule::Save& save);
  void restore(const schedule::Restore& restore);
  void redraw(const schedule::Redraw& redraw);
  void finish(const schedule::Finish& finish);
  void dispatch_soon();
  void dispatch();
  void send_releases();
  void send_occupancy();
  struct Active;
  void add_sampling(const Active& active, wire::OpeningT& opening) const;
  [[nodiscard]] std::vector<std::string> names(const schedule::Route* route) const;

  // A generation that has been submitted and has not ended.
  struct Active {
    Generation generation;
    double could_run_s = 0;  // When it could last be served, by the wait clock.
    int emitted = 0;
    int cached_tokens = 0;  // The prompt tokens found in the prefix cache, which is known once `emitted` > 0.
    schedule::SequenceId sequence = 0;  // The request's latest sequence.
    std::vector<sample::Choice> prompt_scores;
    std::shared_ptr<Constraint> constraint;  // Null unless the generation's constraint is being enforced.
  };

  wire::TaskScope tasks_;
  Cluster& cluster_;
  Stores& stores_;
  ModelId model_;
  std::function<double()> wait_clock_;
  QueueLimit queue_;
  int vocabulary_;
  schedule::Scheduler scheduler_;
  // The pointers are shared, so that an Active survives a cancel() from inside its own callback.
  std::map<GenerationId, std::shared_ptr<Active>> active_;
  std::map<std::string, std::uint32_t> user_numbers_;
  GenerationId next_id_ = 1;
  std::map<StageId, wire::ReleaseT> releases_;
  bool dispatch_posted_ = false;
  bool routes_changed_ = false;
  std::uint64_t decoded_tokens_ = 0;
  plan::Workload workload_{.prompt_tokens = 200, .output_tokens = 200};
  DraftModel* draft_model_;  // May be null.
};

}  // namespace millrace::coordinator
