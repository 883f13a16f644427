#include "coordinator/language_host.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "cluster/files.h"
#include "coordinator/describe.h"

namespace millrace::coordinator {
namespace {

constexpr double kDemandWindowS = 60;
constexpr double kMostBacklog = 3;  // As a multiple of what is running.
constexpr int kTicksPerProbe = 12;
constexpr int kTicksToForgiveAFailure = 240;
constexpr std::size_t kTicksPerRate = 12;
constexpr int kMaxFailures = 20;

}  // namespace

LanguageHost::LanguageHost(Environment& environment, std::shared_ptr<const Listing> listing, Options options,
                           std::shared_ptr<Drafter> drafter)
    : environment_(environment),
      listing_(std::move(listing)),
      options_(std::move(options)),
      requests_(environment, roster_, options_, listing_->shape.vocabulary, std::move(drafter)),
      deployment_(environment, options_, *listing_, roster_, requests_),
      recent_decodes_{{environment.now_s()}} {}

wire::WelcomeT LanguageHost::welcome() const {
  return {.model_hash = listing_->hash,
          .metadata = listing_->metadata,
          .kv_type = options_.kv_type,
          .context = options_.context_tokens};
}

void LanguageHost::handle(Member& member, wire::Message& message) {
  switch (message.type) {
    case wire::Body::Results:
      return requests_.receive(*message.AsResults());
    case wire::Body::Status:
      return update(member, std::move(*message.AsStatus()));
    case wire::Body::Measured:
      return roster_.measured(member, *message.AsMeasured());
    case wire::Body::Probed: {
      if (link_review_.take(member, *message.AsProbed())) return review_links();
      const MemberId peer = message.AsProbed()->peer;
      if (!roster_.probed(member, *message.AsProbed())) return;
      const bool carries_routes = member.serving && (peer == 0 || roster_.members().at(peer).serving);
      return carries_routes ? deployment_.cluster_changed() : deployment_.reconsider();
    }
    case wire::Body::Prepared:
      if (message.AsPrepared()->readiness >= wire::Readiness::Failed)
        return expel(member, message.AsPrepared()->error);
      return deployment_.prepared(member, *message.AsPrepared());
    case wire::Body::Transfer:
      member.transfer = std::move(*message.AsTransfer());
      return;
    case wire::Body::LinkLost:
      return link_lost(member, *message.AsLinkLost());
    case wire::Body::StageFailed:
      return stage_failed(member, *message.AsStageFailed());
    case wire::Body::RequestFailed:
      return requests_.fail(message.AsRequestFailed()->request, message.AsRequestFailed()->error);
    case wire::Body::Drain:
      log::info("{} is draining", member.name);
      member.draining = true;
      return deployment_.cluster_changed();
    default:
      throw Error("it sent an unexpected {}", wire::EnumNameBody(message.type));
  }
}

void LanguageHost::update(Member& member, wire::StatusT status) {
  const std::uint64_t tokens = status.tokens_processed - member.status.tokens_processed;
  const bool is_first = member.status.uptime_s == 0;
  member.tokens_per_s =
      !is_first && status.interval_s > 0 ? static_cast<double>(tokens) / status.interval_s : 0;
  status.speed = std::isfinite(status.speed) ? std::clamp(status.speed, 0.01, 100.0) : 1;
  if (member.leads() && tokens > 0) requests_.step(schedule::StageSpeed{member.serving->id, status.speed});
  member.status = std::move(status);
}

void LanguageHost::link_lost(Member& member, const wire::LinkLostT& lost) {
  for (const auto place : {&Member::serving, &Member::next}) {
    const std::optional<HeldStage>& stage = member.*place;
    if (!stage || stage->id != lost.stage || stage->group.empty()) continue;
    log::warning("{} lost its group: {}", member.name, lost.error);
    ++member.failures;
    for (const MemberId other : stage->group) {
      if (other != member.id && roster_.members().contains(other)) roster_.probe(member, other, true);
    }
    return deployment_.dissolve(lost.stage);
  }
  member.peers.erase(lost.stage);
  const Member* to = roster_.holder(lost.stage);
  if (to == nullptr || to == &member) return;
  log::warning("the link from {} to {} broke: {}", member.name, to->name, lost.error);
  roster_.link_broke(member, *to, lost.error);
  deployment_.cluster_changed();
  // Every sequence on that link passes through both ends, so the one with fewer starts again.
  const auto running = [&](const Member& end) { return requests_.scheduler().use(end.serving->id).running; };
  requests_.step(schedule::StageReset{member.serving && running(member) < running(*to) ? member.serving->id
                                                                                       : lost.stage});
}

void LanguageHost::stage_failed(Member& member, const wire::StageFailedT& failed) {
  if (roster_.holder(failed.stage) != &member) return;
  log::warning("{} could not run a batch: {}", member.name, failed.error);
  if (++member.failures >= kMaxFailures) return expel(member, "its batches keep failing: " + failed.error);
  requests_.step(schedule::StageReset{failed.stage});
}

void LanguageHost::remove(MemberId id, const std::string& kind, const std::string& cause) {
  roster_.remove(id, kind, cause);
  deployment_.cluster_changed();
}

void LanguageHost::review_links() {
  if (!deployment_.flow() || roster_.is_settling() || requests_.scheduler().counters().running > 0) return;
  if (link_review_.advance(*deployment_.flow())) deployment_.cluster_changed();
}

void LanguageHost::tick() {
  if (++ticks_ % kTicksPerProbe == 0) roster_.probe_broken_links();
  if (ticks_ % kTicksToForgiveAFailure == 0) {
    for (auto& [id, member] : roster_.members()) member.failures /= 2;
  }
  recent_decodes_.push_back(
      {environment_.now_s(), requests_.decoded_tokens(), requests_.scheduler().predicted_tokens_per_s()});
  if (recent_decodes_.size() > kTicksPerRate) recent_decodes_.pop_front();
  review_links();
  deployment_.tick();
  follow_demand();
}

// A saturated cluster gets through less than is asked of it, and its queue says by roughly how much.
void LanguageHost::follow_demand() {
  const schedule::Counters counters = requests_.scheduler().counters();
  const std::uint64_t tokens = counters.prompt_tokens + requests_.decoded_tokens();
  const double backlog = std::min(kMostBacklog, counters.waiting / std::max(1.0, 1.0 * counters.running));
  const double rate =
      (1 + backlog) * static_cast<double>(tokens - std::exchange(counted_tokens_, tokens)) / kTickS;
  demand_ += (rate - demand_) * kTickS / kDemandWindowS;
}

Health LanguageHost::health() const { return {deployment_.flow().has_value(), deployment_.detail()}; }

Json LanguageHost::describe() const {
  const double now_s = environment_.now_s();
  const auto& [since_s, tokens_then, predicted_then] = recent_decodes_.front();
  const schedule::Counters counters = requests_.scheduler().counters();
  const plan::Plan none;
  const plan::Plan& plan = deployment_.flow() ? deployment_.flow()->plan : none;
  Json json;
  json["model_hash"] = listing_->hash;
  json["state"] = deployment_.state();
  json["detail"] = deployment_.detail();
  json["layers"] = listing_->shape.layers;
  json["context"] = context_tokens();
  json["objective"] = plan::name_of(options_.objective);
  json["choice"] = deployment_.choice();
  json["predicted"]["decode_tokens_per_s"] = plan.predicted ? plan.predicted->decode_tokens_per_s : 0;
  json["predicted"]["single_stream_tokens_per_s"] =
      plan.predicted ? plan.predicted->single_stream_tokens_per_s : 0;
  double predicted = 0;
  for (const Decodes& tick : recent_decodes_) predicted += tick.predicted_per_s;
  json["predicted"]["current_load_tokens_per_s"] = predicted / static_cast<double>(recent_decodes_.size());
  json["measured"]["decode_tokens_per_s"] =
      static_cast<double>(requests_.decoded_tokens() - tokens_then) / std::max(kTickS, now_s - since_s);
  json["flow_tokens_per_s"] = plan.flow_tokens_per_s;
  json["bottleneck"] = plan.bottleneck;
  json["demand_tokens_per_s"] = demand_;
  Json& requests = json["requests"];
  requests["running"] = counters.running;
  requests["waiting"] = counters.waiting;
  requests["resumed"] = counters.reroutes;
  requests["preempted"] = counters.preemptions;
  requests["decoded_tokens"] = requests_.decoded_tokens();
  requests["cached_tokens"] = counters.cached_tokens;
  requests["drafted_tokens"] = counters.drafted_tokens;
  requests["accepted_drafts"] = counters.accepted_drafts;
  requests["guessed_tokens"] = counters.guessed_tokens;
  requests["right_guesses"] = counters.right_guesses;
  requests["run_ahead_steps"] = counters.run_ahead_steps;
  json["nodes"] = describe_nodes(roster_, deployment_, requests_);
  json["links"] = describe_links(roster_, deployment_);
  json["events"] = describe_events(roster_);
  return json;
}

std::string LanguageHost::export_cluster() const {
  return cluster::cluster_to_toml(deployment_.view([](const Member&) { return true; }).problem.cluster);
}

}  // namespace millrace::coordinator
