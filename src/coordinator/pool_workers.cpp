// The pool's workers and links: how they join, are measured, go absent, come back and leave.
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "coordinator/admission.h"
#include "coordinator/pool.h"
#include "wire/address.h"

namespace millrace::coordinator {
namespace {

using Purpose = LinkTable::Purpose;

// A worker whose connection was closed connects again within this time, unless its process has ended.
constexpr double kReconnectS = 0.5;
constexpr double kMeasuringPatienceS = 30;
constexpr double kLongestRetryS = 16;
constexpr double kLongestProbationS = 3600;
constexpr double kForgivingIntervalS = 60;
constexpr double kLinkRetryIntervalS = 3;
// A worker that has just come back is still connecting to its peers, and they to it.
constexpr double kReconnectingPeersS = 2;

}  // namespace

void Pool::join(std::unique_ptr<wire::Connection> connection, wire::JoinT join) {
  if (const WorkerId id = join.protocol == wire::kProtocol ? find_predecessor(cluster_, join) : 0; id != 0) {
    Worker& earlier = cluster_.workers.at(id);
    if (earlier.session_id == join.session && earlier.state != WorkerState::kDraining) {
      resume(earlier, std::move(connection), std::move(join));
      return settle();
    }
    if (!earlier.is_absent()) cluster_.record({"lost", earlier.name, "it has connected again"});
    change(earlier, WorkerEvent::kGiveUp);
  }
  if (const std::optional<wire::RefusedT> refusal = find_objection(cluster_, join)) {
    cluster_.record({"refused", join.name.substr(0, 100), refusal->reason});
    connection->send_last(wire::encode(*refusal));
  } else {
    admit(std::move(connection), std::move(join));
  }
  settle();
}

void Pool::admit(std::unique_ptr<wire::Connection> connection, wire::JoinT join) {
  const std::string name = choose_name(cluster_, join);
  cluster_.record(
      {"joined", name, std::format("{} at {}; kernels: {}", join.device, join.peer_address, join.kernels)});
  const WorkerId id = ++newest_worker_;
  Worker& worker = cluster_.workers[id] = {.id = id,
                                           .name = name,
                                           .join = std::move(join),
                                           .state_since_s = cluster_.now_s,
                                           .session = std::make_shared<wire::Session>(),
                                           .session_id = executor_.random_id() | 1,
                                           .avoided_until_s = cluster_.now_s + probation_s(cluster_, name),
                                           .status_s = cluster_.now_s};
  attach(worker, std::move(connection), cluster_.newest_stage + 1);
  for (const auto& [model_id, model] : models_) {
    introduce(model_id, worker);
    model->stop_missing(name);
  }
  inherit_stages(worker);
  worker.join.stages.clear();
  review_.redivides |= !worker.join.only_drafts;
  want_plan();
}

void Pool::resume(Worker& worker, std::unique_ptr<wire::Connection> connection, wire::JoinT join) {
  if (worker.is_absent()) cluster_.record({"returned", worker.name, "it has kept its layers and their KV"});
  worker.join.peer_address = std::move(join.peer_address);
  worker.measuring_until_s = cluster_.now_s + kMeasuringPatienceS;
  attach(worker, std::move(connection), 0);
  change(worker, WorkerEvent::kResume);
  // Sending the lists of peers makes each worker reconnect at once, to addresses that may have changed.
  for (const auto& [id, other] : cluster_.workers) {
    if (!other.peers.empty()) send_peers(cluster_, other);
  }
}

void Pool::attach(Worker& worker, std::unique_ptr<wire::Connection> connection, StageId first_stage) {
  const auto on_failure = [this, &worker](const wire::Failure& failure) {
    worker.session->detach();
    cluster_.record({"lost", worker.name, failure.message});
    change(worker, failure.is_silence ? WorkerEvent::kSilence : WorkerEvent::kClose);
    settle();
  };
  connection->set_handlers(
      {.on_message = std::bind_front(&Pool::receive, this, worker.id), .on_failure = on_failure});
  connection->send(wire::encode(
      wire::WelcomeT{.name = worker.name, .session = worker.session_id, .first_stage = first_stage}));
  worker.session->attach(std::move(connection));
}

void Pool::change(Worker& worker, WorkerEvent event) {
  const std::optional<WorkerState> next = next_state(kWorkerTransitions, worker.state, event);
  if (!next) return;
  worker.state = *next;
  worker.state_since_s = cluster_.now_s;
  stores_.follow(worker);
  const auto note_change = [&](const StageSpec& stage) {
    if (stage.member(worker.id) == nullptr) return;
    stale_routes_.insert(stage.model);
    if (event != WorkerEvent::kResume) models_.at(stage.model)->miss(worker.name);
  };
  for (const auto& [id, stage] : cluster_.stages) {
    if (stage.is_live()) note_change(stage);
  }
  // A stage that has just failed is only in the target.
  for (const auto& [id, target] : target_.models) std::ranges::for_each(target.stages, note_change);
  want_plan();
  // Every model is reviewed once the worker is back or gone, because reviews skip a model that is waiting for
  // an absent worker.
  for (const auto& [id, model] : models_) {
    if (event == WorkerEvent::kResume) model->stop_missing(worker.name);
    if (event == WorkerEvent::kResume || *next == WorkerState::kGone) want_review(id, false);
  }
  if (*next == WorkerState::kGone) forget(worker.id);
}

void Pool::forget(WorkerId id) {
  for (auto next = cluster_.stages.begin(); next != cluster_.stages.end();) {
    const StageId stage_id = next->first;
    Stage& stage = (next++)->second;
    if (stage.member(id) == nullptr) continue;
    change(stage, StageEvent::kUnload);
    if (cluster_.stages.contains(stage_id))
      take_report(cluster_.workers.at(id), stage, {.outcome = wire::StageOutcome::Unloaded});
  }
  cluster_.links.remove(id);
  cluster_.workers.erase(id);
}

bool Pool::drain(const std::string& name) {
  for (const auto& [id, worker] : cluster_.workers) {
    if (worker.is_absent() || lower(worker.name) != lower(name)) continue;
    worker.send(wire::DrainT{});
    return true;
  }
  return false;
}

void Pool::receive(WorkerId id, wire::Message& message) {
  Worker& worker = cluster_.workers.at(id);
  try {
    if (worker.session->accept(message)) handle(worker, message);
  } catch (const Error& error) {
    cluster_.record({"lost", worker.name, error.what()});
    change(worker, WorkerEvent::kGiveUp);
    settle();
  }
}

void Pool::handle(Worker& worker, wire::Message& message) {
  // A message about a stage that is gone, or from before this session, is dropped.
  const auto with_stage = [&](StageId id, const auto& take) {
    const auto found = cluster_.stages.find(id);
    if (found != cluster_.stages.end() && found->second.member(worker.id) != nullptr) take(found->second);
  };
  const auto pass_to_model = [&](const Stage& stage) {
    if (stage.state == StageState::kServing) models_.at(stage.model)->receive(stage, message);
  };
  const auto note_fault = [&](const Stage& stage) { stage_faulted(worker, stage, message); };
  switch (message.type) {
    case wire::Body::Results:
      return with_stage(message.AsResults()->stage, pass_to_model);
    case wire::Body::Embedded:
      return with_stage(message.AsEmbedded()->stage, pass_to_model);
    case wire::Body::Drafted:
      return with_stage(message.AsDrafted()->stage, pass_to_model);
    case wire::Body::RequestFailed:
      return with_stage(message.AsRequestFailed()->stage, pass_to_model);
    case wire::Body::Restored:
      return with_stage(message.AsRestored()->stage, pass_to_model);
    case wire::Body::Saved:
      with_stage(message.AsSaved()->stage, pass_to_model);
      if (handovers_.is_waiting()) break;
      return;
    case wire::Body::Stored:
      stores_.take_report(worker, *message.AsStored());
      if (handovers_.is_waiting()) break;
      return;
    case wire::Body::Status:
      return take_status(worker, std::move(*message.AsStatus()));
    case wire::Body::Transfer:
      return with_stage(message.AsTransfer()->stage,
                        [&](Stage& stage) { stage.transfers[worker.id] = *message.AsTransfer(); });
    case wire::Body::StageFailed:
      with_stage(message.AsStageFailed()->stage, note_fault);
      break;
    case wire::Body::GroupBroke:
      with_stage(message.AsGroupBroke()->stage, note_fault);
      break;
    case wire::Body::StageReport:
      with_stage(message.AsStageReport()->stage,
                 [&](Stage& stage) { take_report(worker, stage, *message.AsStageReport()); });
      break;
    case wire::Body::Measured:
      measured(worker, *message.AsMeasured());
      break;
    case wire::Body::Probed:
      if (cluster_.links.record(worker.id, *message.AsProbed())) links_changed();
      return tend_links();  // Links often change many at a time, so the next tick reroutes for them all.
    case wire::Body::LinkLost:
      return link_lost(worker, *message.AsLinkLost());
    case wire::Body::Drain:
      log::info("{} is draining", worker.name);
      change(worker, WorkerEvent::kDrain);
      break;
    default:
      throw Error("it sent an unexpected {}", wire::EnumNameBody(message.type));
  }
  settle();
}

void Pool::introduce(ModelId model, Worker& worker) {
  const ModelSpec& spec = *models_.at(model)->spec();
  worker.models[model].is_suited = spec.suits(worker);
  if (!worker.models[model].is_suited) return;
  worker.measuring_until_s = cluster_.now_s + kMeasuringPatienceS;
  worker.send(wire::ModelT{.model = model,
                           .fingerprint = spec.fingerprint,
                           .metadata = spec.listing->metadata,
                           .kv_type = spec.options.kv_type,
                           .context = spec.options.context_tokens,
                           .draft_vocabulary = spec.drafting ? spec.drafting->vocabulary : 0});
}

void Pool::measured(Worker& worker, const wire::MeasuredT& measured) {
  if (!worker.models.contains(measured.model) || !worker.models.at(measured.model).is_suited) return;
  worker.measuring_until_s = cluster_.now_s + kMeasuringPatienceS;
  if (!measured.error.empty()) return note_failure(worker, measured.model, measured.error);
  ModelRecord record{.is_suited = true,
                     .is_measured = true,
                     .host_bytes_per_s = measured.host_bytes_per_s,
                     .max_batch_tokens = measured.max_batch_tokens};
  if (language_model(measured.model) != nullptr) {
    if (record.max_batch_tokens < 1 || !(record.host_bytes_per_s >= 0 && record.host_bytes_per_s < 1e15))
      throw Error("it reported impossible limits");
    const std::string place = "its profile";
    record.profile = std::make_shared<cluster::Profile>(
        cluster::profile_from_json(parse_json(measured.profile, place), place));
  }
  worker.models.at(measured.model) = std::move(record);
  want_review(measured.model, true);
  // Links are measured only after the worker's first model, so that the two measurements do not slow each
  // other. A worker for a draft model needs no links measured.
  if (cluster_.links.has(worker.id) || worker.join.only_drafts) return;
  const std::string host = wire::Address::parse(worker.join.peer_address, "").host;
  for (const LinkEnds& ends : cluster_.links.add(worker.id, host)) probe(ends, Purpose::kPlanning);
}

void Pool::note_failure(Worker& worker, ModelId model, const std::string& error) {
  ModelRecord& record = worker.models.at(model);
  ++record.failures;
  record.retry_s = cluster_.now_s + std::min(std::pow(2.0, record.failures), kLongestRetryS);
  record.avoided_until_s = cluster_.now_s + std::min(std::pow(4.0, record.failures), kLongestProbationS);
  if (std::exchange(record.error, error) != error)
    cluster_.record(
        {"failed", worker.name, "it refused the model, and will be asked again: " + error, model});
  want_plan();
}

void Pool::take_status(Worker& worker, wire::StatusT status) {
  for (const auto& done : status.stages) {
    const Stage* stage = cluster_.live_stage(done->stage);
    if (stage == nullptr || done->tokens == 0 || !worker.models.contains(stage->model)) continue;
    ModelRecord& record = worker.models.at(stage->model);
    record.tokens_processed += done->tokens;
    record.busy_s += done->busy_s;
    record.speed = std::isfinite(done->speed) ? std::clamp(done->speed, 0.01, 100.0) : 1;
    if (LanguageModel* model = language_model(stage->model); model != nullptr && stage->leader() == worker.id)
      model->step(schedule::StageSpeed{stage->id, record.speed});
  }
  worker.status = std::move(status);
  worker.status_s = cluster_.now_s;
}

// Times are whole numbers of ticks, so they can be compared exactly.
void Pool::tick_worker(Worker& worker) {
  const double now_s = cluster_.now_s;
  worker.session->acknowledge();
  if (std::fmod(now_s, kForgivingIntervalS) == 0) worker.recent_faults /= 2;
  for (const auto& [model, record] : worker.models) {
    if (now_s == record.retry_s && !record.is_measured) introduce(model, worker);
    if (now_s == record.avoided_until_s || now_s == worker.avoided_until_s) want_review(model, true);
  }
  const double patience_s = worker.state == WorkerState::kSilent ? options_.max_wait_s : kReconnectS;
  if (worker.is_absent() && now_s > worker.state_since_s + patience_s)
    return change(worker, WorkerEvent::kGiveUp);

  const auto is_needed = [&](const auto& entry) {
    const Stage& stage = entry.second;
    return stage.is_live() && stage.member(worker.id) != nullptr &&
           models_.at(stage.model)->is_using(stage.id);
  };
  if (worker.state != WorkerState::kDraining || std::ranges::any_of(cluster_.stages, is_needed)) return;
  worker.session->close_with(wire::encode(wire::DismissT{}));
  cluster_.record({"left", worker.name, "it has drained"});
  change(worker, WorkerEvent::kGiveUp);
}

void Pool::probe(LinkEnds ends, Purpose purpose) {
  const auto [from, to] = ends;
  if (!cluster_.links.begin_probe(ends, purpose)) return;
  cluster_.workers.at(from).send(
      wire::ProbeT{.peer = to,
                   .address = to == 0 ? "" : cluster_.workers.at(to).join.peer_address,
                   .is_brief = cluster_.links.is_large()});
}

void Pool::link_lost(Worker& from, const wire::LinkLostT& lost) {
  const Stage* stage = cluster_.live_stage(lost.stage);
  if (stage == nullptr || !cluster_.links.has(from.id)) return;
  LanguageModel* model = language_model(stage->model);
  const Worker& to = cluster_.workers.at(stage->leader());
  // The report is ignored if the peer is absent or either end has only just come back. The worker repeats the
  // report if the link stays down.
  const bool is_reconnecting =
      cluster_.now_s < std::max(from.state_since_s, to.state_since_s) + kReconnectingPeersS;
  if (model == nullptr || &to == &from || to.is_absent() ||
      (is_reconnecting && from.peers.contains(lost.stage)))
    return;
  log::warning("the link from {} to {} broke: {}", from.name, to.name, lost.error);
  from.peers.erase(lost.stage);
  send_peers(cluster_, from);
  cluster_.links.mark_broken({from.id, to.id}, lost.error);
  probe({from.id, to.id}, Purpose::kPlanning);
  links_changed();
  // Every sequence on the broken link passes through the stages at both of its ends, so it is enough to reset
  // the one that has fewer sequences.
  StageId reset = lost.stage;
  for (const Stage* own : cluster_.live_stages_of(stage->model)) {
    if (own->leader() == from.id && own->state == StageState::kServing &&
        model->scheduler().use(own->id).running < model->scheduler().use(reset).running)
      reset = own->id;
  }
  // Routes are updated before the reset, so that the requests do not start again on the broken link.
  settle();
  model->step(schedule::StageReset{reset});
}

void Pool::links_changed() {
  for (const auto& [id, model] : models_) {
    if (language_model(id) == nullptr) continue;
    if (model->has_served()) stale_routes_.insert(id);
    want_review(id, false);
  }
}

void Pool::tend_links() {
  LinkTable& links = cluster_.links;
  if (cluster_.now_s >= retried_links_s_ + kLinkRetryIntervalS) {
    retried_links_s_ = cluster_.now_s;
    for (const auto& [ends, measurement] : links.measurements()) {
      if (!measurement.link.exists() && cluster_.has_both_ends(ends)) probe(ends, Purpose::kRetry);
    }
  }
  // A link is reviewed only while nothing else is going on.
  const auto is_busy = [](const auto& entry) { return entry.second->has_requests(); };
  const auto is_reviewing = [](const auto& entry) { return entry.second != Purpose::kRetry; };
  if (!may_have_links_to_review_ || std::ranges::any_of(models_, is_busy) ||
      std::ranges::any_of(links.probes(), is_reviewing) || !stale_routes_.empty() || cluster_.is_measuring())
    return;
  std::vector<LinkEnds> used;
  for (const auto& [id, model] : models_) {
    const LanguageModel* language = language_model(id);
    if (language != nullptr && language->flow())
      std::ranges::copy(links_in_use(*language->flow()), std::back_inserter(used));
  }
  const std::optional<LinkEnds> next = used.empty() ? std::nullopt : links.next_to_review(std::move(used));
  if (next && cluster_.has_both_ends(*next)) return probe(*next, Purpose::kReview);
  may_have_links_to_review_ = next.has_value();
  if (!next && links.take_review_news()) links_changed();
}

}  // namespace millrace::coordinator
