#pragma once

#include <atomic>
#include <unordered_map>

#include "coordinator/drafter.h"
#include "coordinator/options.h"
#include "coordinator/queue_limit.h"
#include "coordinator/roster.h"
#include "coordinator/service.h"
#include "schedule/scheduler.h"

namespace millrace::coordinator {

// Drives the scheduler: generations and workers' results go in, and its actions go out to workers and
// clients.
class Requests {
 public:
  Requests(Environment& environment, Roster& roster, const Options& options, int vocabulary,
           std::shared_ptr<Drafter> drafter);
  Requests(const Requests&) = delete;
  Requests& operator=(const Requests&) = delete;
  ~Requests();

  std::optional<GenerationId> submit(Generation generation);
  Outcome cancel(GenerationId id);
  void fail(GenerationId id, const std::string& cause, Ending ending = Ending::kUnavailable);
  // With a cause, requests that have no route end with it instead of waiting for one.
  void set_unavailable(std::optional<std::string> cause);

  void step(schedule::Event event);
  void receive(wire::ResultsT& results);

  [[nodiscard]] const schedule::Scheduler& scheduler() const { return scheduler_; }
  [[nodiscard]] std::uint64_t decoded_tokens() const { return decoded_tokens_; }
  [[nodiscard]] int cached_tokens(GenerationId id) const;
  [[nodiscard]] int longest_context() const { return longest_context_; }  // Of all topologies so far.
  // The lengths of recent requests.
  [[nodiscard]] const plan::Workload& workload() const { return workload_; }

 private:
  void perform(std::vector<schedule::Action> actions, const wire::ResultT* result = nullptr);
  void take(const wire::ResultT& result);
  void send(schedule::Dispatch& dispatch);
  void order(const schedule::Draft& draft);
  void emit(const schedule::Emit& emit, const wire::ResultT& result);
  void redraw(const schedule::Redraw& redraw);
  void finish(const schedule::Finish& finish);
  void dispatch_soon();
  void dispatch();
  void send_releases();
  void send_outlooks();
  [[nodiscard]] std::unique_ptr<wire::OpeningT> opening(const schedule::Pass& pass) const;
  [[nodiscard]] std::vector<std::string> names(const schedule::Route* route) const;

  [[nodiscard]] std::string why_context_is_short(std::int64_t tokens) const;

  struct Active {
    Generation generation;
    int emitted = 0;
    int cached_tokens = 0;              // Known once it has emitted a token.
    schedule::SequenceId sequence = 0;  // Its latest.
    std::vector<sample::Choice> prompt_scores;
    std::shared_ptr<Constraint> constraint;  // Null until it holds.
    // Its latest Draft's number. The drafter's thread watches it, and gives up when it changes or is gone.
    std::shared_ptr<std::atomic<std::uint64_t>> order = std::make_shared<std::atomic<std::uint64_t>>();
  };

  Errands errands_;
  Roster& roster_;
  QueueLimit queue_;
  int vocabulary_;
  schedule::Scheduler scheduler_;
  // Shared, so that one outlives a cancel() from inside its own callback.
  std::unordered_map<GenerationId, std::shared_ptr<Active>> active_;
  std::map<std::string, std::uint32_t> user_numbers_;
  int context_ = 0;
  int longest_context_ = 0;
  GenerationId next_id_ = 1;
  std::map<StageId, wire::ReleaseT> releases_;
  std::optional<std::string> unavailable_;
  bool dispatch_posted_ = false;
  bool routes_changed_ = false;
  std::uint64_t decoded_tokens_ = 0;
  plan::Workload workload_{.prompt_tokens = 200, .output_tokens = 200};
  std::shared_ptr<Drafter> drafter_;
};

}  // namespace millrace::coordinator
