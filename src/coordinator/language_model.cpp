#include "coordinator/language_model.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "cluster/files.h"
#include "coordinator/describe.h"

namespace millrace::coordinator {
namespace {

constexpr double kDemandWindowS = 60;
constexpr double kMostBacklog = 3;  // Waiting requests count for at most this many times the running ones.
constexpr double kLoadedRequests = 2;
constexpr std::size_t kTicksPerRate = 12;
constexpr double kReviewIntervalS = 30;
// Reviews are this rare while conditions have not drifted, since a new search can then only improve on one
// that ran out of time.
constexpr double kSteadyReviewIntervalS = 600;

}  // namespace

LanguageModel::LanguageModel(const PoolContext& pool, ModelId id, std::shared_ptr<const ModelSpec> spec,
                             DraftModel* draft_model)
    : ManagedModel(pool, id, std::move(spec)),
      requests_(pool, id, *spec_, draft_model, [this] { return held_up_s(); }),
      recent_rates_{{pool.executor.now_s()}},
      reviewed_s_(pool.cluster.now_s) {}

void LanguageModel::reroute() {
  const std::vector<const Stage*> staying = usable_stages(false);
  flow_ = solve_flow(pool_.cluster, id_, *spec_, requests_.workload(), staying);
  const bool lacks_route = !flow_;
  if (const std::vector<const Stage*> all = usable_stages(true); lacks_route && all != staying)
    flow_ = solve_flow(pool_.cluster, id_, *spec_, requests_.workload(), all);
  const int context_before = context_tokens();
  set_usable_context(flow_ ? flow_->view.problem.context_tokens : 0, lacks_route);
  if (is_whole()) has_deferred_lines_ = false;
  if (context_tokens() != context_before)
    log::info("the context is {} tokens, of the model's {}", context_tokens(), spec_->options.context_tokens);

  schedule::Topology topology = topology_of(pool_.cluster, id_, *spec_, flow_);
  if (flow_) {
    topology.context = context_tokens();
    topology.usable_context = usable_context();
  }
  open_links(pool_.cluster, topology, flow_, spec_->options.activation_bits);
  requests_.step(schedule::SetTopology{std::move(topology)});
}

void LanguageModel::receive(const Stage& stage, wire::Message& message) {
  if (wire::ResultsT* results = message.AsResults()) return requests_.receive(*results);
  if (const wire::RequestFailedT* failed = message.AsRequestFailed())
    return requests_.fail(failed->request, failed->error);
  if (const wire::SavedT* saved = message.AsSaved())
    return requests_.step(schedule::Saved{saved->sequence, stage.id});
  if (const wire::RestoredT* restored = message.AsRestored()) {
    const auto failed_at = restored->failed_at < 0 ? std::nullopt : std::optional(restored->failed_at);
    return requests_.step(schedule::Restored{restored->sequence, stage.id, failed_at});
  }
  if (message.AsStageFailed() == nullptr)
    throw Error("it sent {} for a language model", wire::EnumNameBody(message.type));
  requests_.step(schedule::StageReset{stage.id});
}

bool LanguageModel::is_using(StageId stage) const {
  return (flow_ && std::ranges::count(flow_->stages, stage) > 0) || scheduler().use(stage).running > 0 ||
         scheduler().has_unsaved_work(stage);
}

RequestProgress LanguageModel::progress(GenerationId id) const {
  return {scheduler().route(id) != nullptr && usable_context() > 0, scheduler().computed_tokens(id)};
}

// Fails the requests that have waited too long. Batch work has no deadline, so it waits while there is no
// route. But if it is only too long for the usable context, it ends at once, to be submitted again later.
void LanguageModel::refuse_overdue() {
  const bool is_reduced = usable_context() > 0;
  for (const Requests::Blocked& request : requests_.find_blocked(usable_context())) {
    has_deferred_lines_ |= request.is_batch && is_reduced;
    if (request.is_batch ? is_reduced : has_waited_too_long(request.since_s))
      requests_.fail(request.id, obstacle(), is_reduced ? Ending::kCutShort : Ending::kUnavailable);
  }
}

// Updates the averages of the load. A saturated cluster processes fewer tokens than are asked of it, so the
// demand is scaled up by the ratio of waiting to running requests.
void LanguageModel::follow_load() {
  const schedule::Counters counters = scheduler().counters();
  const std::uint64_t tokens = counters.prompt_tokens + requests_.decoded_tokens();
  const double backlog = std::min(kMostBacklog, counters.waiting / std::max(1.0, 1.0 * counters.running));
  const double rate =
      (1 + backlog) * static_cast<double>(tokens - std::exchange(counted_tokens_, tokens)) / wire::kTickS;
  constexpr double kWeight = wire::kTickS / kDemandWindowS;
  demand_tokens_per_s_ += kWeight * (rate - demand_tokens_per_s_);
  open_requests_ += kWeight * (counters.running + counters.waiting - open_requests_);
  recent_rates_.push_back(
      {pool_.executor.now_s(), requests_.decoded_tokens(), scheduler().predicted_tokens_per_s()});
  if (recent_rates_.size() > kTicksPerRate) recent_rates_.pop_front();
}

bool LanguageModel::is_under_load() const { return open_requests_ > kLoadedRequests; }

void LanguageModel::add_demand(Demand& demand) const {
  requests_.add_demand(demand);
  if (has_deferred_lines_) {
    demand.urgency = std::max(demand.urgency, Demand::Urgency::kBatch);
    demand.longest_request_tokens = context_tokens() - 1;
    if (requests_.is_empty()) demand.shortest_request_tokens = demand.longest_request_tokens;
  }
  demand.tokens_per_s = demand_tokens_per_s_;
}

bool LanguageModel::wants_review() {
  const double age_s = pool_.cluster.now_s - reviewed_s_;
  if (age_s <= kReviewIntervalS || requests_.decoded_tokens() == reviewed_tokens_) return false;
  Conditions now{.workload = requests_.workload()};
  for (const auto& [id, worker] : pool_.cluster.workers) now.speeds[id] = worker.models.at(id_).speed;
  if (age_s <= kSteadyReviewIntervalS && !have_drifted(reviewed_conditions_, now)) return false;
  reviewed_s_ = pool_.cluster.now_s;
  reviewed_tokens_ = requests_.decoded_tokens();
  reviewed_conditions_ = std::move(now);
  return true;
}

Json LanguageModel::describe() const {
  const plan::Plan none;
  const plan::Plan& plan = flow_ ? flow_->plan : none;
  const plan::Prediction predicted = plan.predicted.value_or(plan::Prediction{});
  Json json = describe_common();
  json["objective"] = plan::name_of(spec_->options.objective);
  json["choice"] = target().verdict == ModelTarget::Verdict::kPlaced ? target().reason : "";
  double predicted_now = 0;
  for (const RateSample& sample : recent_rates_) predicted_now += sample.predicted_per_s;
  json["predicted"] = {
      {"decode_tokens_per_s", predicted.decode_tokens_per_s},
      {"single_stream_tokens_per_s", predicted.single_stream_tokens_per_s},
      {"current_load_tokens_per_s", predicted_now / static_cast<double>(recent_rates_.size())}};
  const RateSample& oldest = recent_rates_.front();
  json["measured"]["decode_tokens_per_s"] =
      static_cast<double>(requests_.decoded_tokens() - oldest.decoded_tokens) /
      std::max(wire::kTickS, pool_.executor.now_s() - oldest.time_s);
  json["flow_tokens_per_s"] = plan.flow_tokens_per_s;
  json["bottleneck"] = plan.bottleneck;
  json["demand_tokens_per_s"] = demand_tokens_per_s_;
  const schedule::Counters counters = scheduler().counters();
  json["requests"] = {{"running", counters.running},
                      {"waiting", counters.waiting},
                      {"resumed", counters.reroutes},
                      {"preempted", counters.preemptions},
                      {"decoded_tokens", requests_.decoded_tokens()},
                      {"computed_tokens", counters.prompt_tokens},
                      {"cached_tokens", counters.cached_tokens},
                      {"restored_tokens", counters.restored_tokens},
                      {"fetched_tokens", counters.fetched_tokens},
                      {"failed_restores", counters.failed_restores},
                      {"drafted_tokens", counters.drafted_tokens},
                      {"accepted_drafts", counters.accepted_drafts},
                      {"guessed_tokens", counters.guessed_tokens},
                      {"right_guesses", counters.right_guesses},
                      {"run_ahead_steps", counters.run_ahead_steps}};
  std::set<StageId> in_min_cut;
  for (std::size_t i = 0; i < plan.nodes.size(); ++i) {
    if (plan.nodes[i].in_min_cut) in_min_cut.insert(flow_->stages[i]);
  }
  for (Json& node : json["nodes"]) {
    const schedule::StageUse use = scheduler().use(node["stage"]);
    node["bottleneck"] = in_min_cut.contains(node["stage"].get<StageId>());
    node["kv_blocks_used"] = use.used_blocks;
    node["kv_blocks_cached"] = use.cached_blocks;
  }
  if (draft_model() != nullptr) json["draft"] = draft_model()->describe();
  if (flow_) json["links"] = describe_links(pool_.cluster, *flow_);
  return json;
}

std::string LanguageModel::export_cluster() const {
  const Cluster& cluster = pool_.cluster;
  std::map<WorkerId, Memory> memory;
  for (const auto& [id, bytes] : plannable_memory(cluster, {spec_.get()})) {
    const Worker& worker = cluster.workers.at(id);
    if (!worker.is_absent() && cluster.is_measured(worker, id_)) memory[id] = bytes - charge_for(worker, {});
  }
  return cluster::cluster_to_toml(
      take_view(cluster, id_, *spec_, context_tokens(), requests_.workload(), memory).problem.cluster);
}

}  // namespace millrace::coordinator
