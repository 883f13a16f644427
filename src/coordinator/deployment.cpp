#include "coordinator/deployment.h"

#include <bit>
#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cluster/costs.h"
#include "coordinator/profiles.h"
#include "wire/secret.h"

namespace millrace::coordinator {
namespace {

constexpr double kReviewIntervalS = 30;
// With nothing new to go on, a search can only make up for one that ran out of time.
constexpr double kSteadyReviewIntervalS = 600;
// Workers of an earlier coordinator all retry within this time.
constexpr double kRejoinS = 3;
// Requests wait this long for a worker that was only restarted, before they are told that the model does not
// fit.
constexpr double kLossGraceS = 2;
constexpr double kJoiningGraceS = 6;       // After a restart, workers come back one by one.
constexpr int kLeastContextTokens = 2048;  // Unless the model has less, or the user asks for it.

}  // namespace

Deployment::Deployment(Environment& environment, const Options& options, const Listing& listing,
                       Roster& roster, Requests& requests)
    : environment_(environment),
      errands_(environment),
      options_(options),
      listing_(listing),
      roster_(roster),
      requests_(requests),
      context_(context_of(options.context_tokens)),
      // Random, so that a late batch meant for an earlier coordinator's stage finds none.
      next_stage_(1 + wire::random_id() % (1U << 31)) {
  if (!options.forced_plan.empty()) forced_ = read_forced_layout(options.forced_plan, listing.shape);
  if (model::parse_kv_type(options.kv_type) == model::KvType::kQ8 && !listing.shape.anatomy.heads_fill_blocks)
    log::warning("KV is stored as f16: q8_0 needs a head size that is a multiple of 32");
}

Deployment::Context Deployment::context_of(int tokens) const {
  Context context{tokens,
                  cluster::footprint_of(listing_.shape, model::parse_kv_type(options_.kv_type), tokens)};
  if (options_.activation_bits != 0) context.model.activation_bits = options_.activation_bits;
  return context;
}

std::vector<int> Deployment::contexts_to_try() const {
  // A forced layout gives way to a search once it has served, which it should not do for a longer context.
  std::vector<int> contexts{has_served_ && !forced_.empty() ? context_.tokens : options_.context_tokens};
  while (options_.context_may_shrink && contexts.back() > kLeastContextTokens) {
    const int power = static_cast<int>(std::bit_floor(static_cast<unsigned>(contexts.back() - 1)));
    contexts.push_back(contexts.back() > power + power / 2 ? power + power / 2 : power);
  }
  return contexts;
}

ClusterView Deployment::view(const std::function<bool(const Member&)>& include) const {
  return view(include, context_);
}

ClusterView Deployment::view(const std::function<bool(const Member&)>& include,
                             const Context& context) const {
  return take_view(roster_, {context.model, listing_.hash, context.tokens, requests_.workload()}, include);
}

ClusterView Deployment::view_for_division() const {
  const Context context = context_of(contexts_to_try().back());
  return take_view(roster_, {context.model, listing_.hash, context.tokens, requests_.workload(), true},
                   [](const Member& member) { return !member.draining; });
}

void Deployment::allotments_changed() {
  // A plan that is being prepared may wait for memory that will now never be free.
  target_.clear();
  reconsider();
}

void Deployment::cluster_changed() {
  const auto gone = [&](const auto& entry) {
    return !roster_.members().contains(entry.first) || roster_.members().at(entry.first).draining;
  };
  if (std::ranges::any_of(target_, gone)) target_.clear();
  reroute();
  reconsider();
}

void Deployment::unload(StageId stage) {
  for (auto& [id, member] : roster_.members()) {
    const bool serves = member.serving && member.serving->id == stage;
    const bool prepares = member.next && member.next->id == stage;
    if (serves || prepares) member.send(wire::UnloadT{.stage = stage});
    if (serves) roster_.set_serving(member, std::nullopt);
    if (prepares) member.next.reset();
    if ((serves || prepares) && !member.next && !member.serving && target_.contains(id)) target_.clear();
  }
}

void Deployment::unload_broken_groups() {
  for (const auto& [id, member] : roster_.members()) {
    if (!member.serving) continue;
    const StageId stage = member.serving->id;
    const auto serves_it = [&](MemberId other) {
      const auto found = roster_.members().find(other);
      return found != roster_.members().end() && found->second.serving && found->second.serving->id == stage;
    };
    if (!std::ranges::all_of(member.serving->group, serves_it)) unload(stage);
  }
}

void Deployment::dissolve(StageId stage) {
  target_.clear();
  unload(stage);
  cluster_changed();
}

void Deployment::reroute() {
  unload_broken_groups();
  ClusterView staying = view([](const Member& member) { return member.serving && !member.draining; });
  // A draining worker serves on until there is a route without it, unless none can be had.
  const bool drainers_serve = !unfit_ && std::ranges::any_of(roster_.members(), [](const auto& entry) {
    return entry.second.draining;
  }) && !std::holds_alternative<plan::Plan>(score_remains(staying.problem, staying.serving));
  if (drainers_serve) staying = view([](const Member& member) { return member.serving.has_value(); });
  const bool was_routed = flow_.has_value();
  flow_ = install_routes(std::move(staying), options_.activation_bits, roster_, requests_);
  if (was_routed && !flow_) unrouted_s_ = environment_.now_s();
  if (!flow_) return;
  has_served_ = true;
  unfit_.reset();
  requests_.set_unavailable({});
}

void Deployment::reconsider() {
  changed_s_ = environment_.now_s();
  stale_ = true;
  ask();
}

Conditions Deployment::conditions() const {
  Conditions now{.workload = requests_.workload()};
  for (const auto& [id, member] : roster_.members()) now.speeds[id] = member.status.speed;
  return now;
}

bool Deployment::is_review_due(double now_s) const {
  if (now_s <= asked_s_ + kReviewIntervalS || requests_.decoded_tokens() == asked_tokens_) return false;
  return now_s > asked_s_ + kSteadyReviewIntervalS || have_drifted(asked_conditions_, conditions());
}

void Deployment::tick() {
  const double now_s = environment_.now_s();
  // A flapping worker earns trust again.
  const bool trust_due = std::ranges::any_of(roster_.members(), [&](const auto& entry) {
    return entry.second.trusted_s > asked_s_ && entry.second.trusted_s <= now_s;
  });
  if (trust_due || is_review_due(now_s)) stale_ = true;
  ask();
  // No request fails on a verdict that is about to be replaced.
  if (unfit_ && now_s > std::max(unrouted_s_, changed_s_) + (has_served_ ? kLossGraceS : kJoiningGraceS))
    requests_.set_unavailable(roster_.is_settling() || stale_ || asking_ ? std::nullopt : unfit_);
  dismiss_drained();
}

std::optional<std::string> Deployment::awaited() const {
  if (has_served_) return std::nullopt;
  const ClusterView all = view([](const Member& member) { return !member.draining; });
  if (std::cmp_less(all.members.size(), options_.wait_for)) {
    return std::format("waiting for workers: {} of {} are ready", all.members.size(), options_.wait_for);
  }
  std::vector<std::string> absent;
  for (const auto& [name, placement] : forced_) {
    const auto lower_name = [](const cluster::Machine& machine) { return lower(machine.name); };
    if (std::ranges::count(all.problem.cluster.machines(), name, lower_name) == 0) absent.push_back(name);
  }
  if (!absent.empty())
    return std::format("waiting for the workers that --plan names: {}", join(absent, ", "));
  const bool just_rejoined = std::ranges::any_of(roster_.members(), [&](const auto& entry) {
    return entry.second.join.held_model == listing_.hash &&
           environment_.now_s() < entry.second.joined_s + kRejoinS;
  });
  if (just_rejoined) return "waiting for the other workers to rejoin";
  return std::nullopt;
}

void Deployment::ask() {
  if (!stale_ || asking_ || !target_.empty()) return;
  const double now_s = environment_.now_s();
  // Workers that keep arriving must not hold up a repair for ever.
  constexpr double kLongestWaitS = 8;
  if (roster_.is_settling() && (flow_ || !has_served_ || now_s < unrouted_s_ + kLongestWaitS)) return;
  if (awaited()) return;
  stale_ = false;
  asking_ = true;
  asked_s_ = now_s;
  asked_tokens_ = requests_.decoded_tokens();
  asked_conditions_ = conditions();

  std::vector<Question> questions;
  for (const int tokens : contexts_to_try()) questions.push_back(question_for(tokens));
  errands_.offload(
      Environment::Work::kPlanning, [this, &environment = environment_, questions = std::move(questions)] {
        plan::Outcome outcome = plan::NoFit{};
        auto question = questions.begin();
        for (; question != questions.end() && std::holds_alternative<plan::NoFit>(outcome); ++question) {
          try {
            outcome = environment.answer(*question);
          } catch (const std::exception& error) {
            outcome = plan::NoFit{.message = error.what()};
          }
        }
        return [this, view = (question - 1)->view, outcome = std::move(outcome)] {
          asking_ = false;
          adopt(view, outcome);
        };
      });
}

Question Deployment::question_for(int context_tokens) const {
  // Workers on probation are used too if the routes are gone, or about to go.
  const bool short_handed = !flow_ || std::ranges::any_of(roster_.members(), [](const auto& entry) {
    const Member& member = entry.second;
    return member.draining || (member.serving && member.exceeds_allotment(*member.serving));
  });
  const auto takes_part = [&](const Member& member) {
    return !member.draining && (short_handed || member.serving || member.trusted_s <= asked_s_);
  };
  Question question{.view = view(takes_part, context_of(context_tokens)),
                    .objective = options_.objective,
                    .group_size = options_.group_size,
                    .forced = forced_,
                    .has_served = has_served_};
  refine_profiles(roster_, question.view);
  std::vector<plan::Allotment> allotments;
  allotments.reserve(question.view.members.size());
  for (const MemberId id : question.view.members)
    allotments.push_back(roster_.members().at(id).allotment.value_or(plan::Allotment{1, UINT64_MAX}));
  question.view.problem = plan::allotted(std::move(question.view.problem), allotments);
  const int machines = question.view.problem.cluster.size();
  question.one_pipeline =
      machines > 1 && std::ranges::count(allotments, 1.0, &plan::Allotment::time) == options_.local_workers &&
      machines == options_.local_workers && machines < std::ssize(context_.model.cuts()) &&
      options_.objective != plan::Objective::kLatency;
  if (question.one_pipeline) {
    question.objective = plan::Objective::kThroughput;
    question.group_size = std::max(options_.group_size, tune::kNoGroups);
  }
  return question;
}

void Deployment::adopt(const ClusterView& view, const plan::Outcome& outcome) {
  const auto gone = [&](MemberId id) {
    return !roster_.members().contains(id) || roster_.members().at(id).draining;
  };
  if (std::ranges::any_of(view.members, gone)) return reconsider();
  const auto has_lost_memory = [&](int machine) {
    const std::optional<plan::Allotment>& allotment = roster_.members().at(view.members[machine]).allotment;
    return allotment && std::max<std::uint64_t>(1, allotment->memory_bytes) <
                            view.problem.cluster.machine(machine).memory_bytes;
  };
  if (std::ranges::any_of(std::views::iota(0, view.problem.cluster.size()), has_lost_memory))
    return reconsider();
  if (const auto* no_fit = std::get_if<plan::NoFit>(&outcome)) {
    if (stale_) return ask();
    const std::string cause = std::format("the model does not fit the cluster: {}", no_fit->message);
    const bool is_news = cause != std::exchange(unfit_, cause);
    if (is_news) warn_of_drainers();
    // Another model is waiting for that memory.
    for (const auto& [id, member] : roster_.members()) {
      if (member.serving && member.exceeds_allotment(*member.serving)) unload(member.serving->id);
    }
    reroute();
    if (unfit_ && is_news) log::error("{}", cause);
    return;
  }
  unfit_.reset();
  requests_.set_unavailable({});
  target_context_ = {view.problem.context_tokens, view.problem.model};
  const auto& plan = std::get<plan::Plan>(outcome);
  target_choice_ = plan.choice;
  const plan::Groups groups = plan::groups_in(plan.layout());
  std::map<MemberId, plan::Placement> target;
  for (auto& [id, member] : roster_.members()) {
    const auto machine = static_cast<int>(std::ranges::find(view.members, id) - view.members.begin());
    plan::Node node{.left_out = "it keeps dropping out, and is on probation"};
    if (machine < std::ssize(view.members)) node = plan.nodes[machine];
    if (member.allotment && member.allotment->time == 0) node.left_out = "it serves other models";
    if (member.is_measured() && !member.draining) member.left_out = node.left_out;
    if (!node.layers.empty()) target[id] = {node.layers, node.pipeline};
    // Any Unload also frees the layers that a worker kept from an earlier coordinator.
    if (!std::exchange(member.join.held_model, {}).empty() && node.layers.empty())
      member.send(wire::UnloadT{});
    HeldStage stage{.layers = node.layers,
                    .pipeline = node.pipeline,
                    .kv_blocks = static_cast<int>(std::min<std::int64_t>(node.kv_blocks, 1 << 20)),
                    .sequences = std::min(node.sequences, kMaxStageSequences),
                    .host_expert_layers = node.host_expert_layers,
                    .expert_cache_bytes = node.expert_cache_bytes,
                    .host_bytes = node.host_bytes,
                    .added_bytes = node.added_bytes,
                    .context_tokens = target_context_.tokens};
    const auto group = std::ranges::find_if(
        groups, [&](const plan::Group& one) { return std::ranges::count(one.machines, machine) > 0; });
    if (group == groups.end()) {
      prepare({id}, stage);
    } else if (group->machines[0] == machine) {
      for (const int other : group->machines) stage.group.push_back(view.members[other]);
      stage.share.weights = group->shares;
      prepare(stage.group, stage);
    }
  }
  target_ = std::move(target);
  advance();
}

// Another worker is asked for a part before the hub is, and before a coordinator to which the link is no
// faster.
std::vector<std::unique_ptr<wire::PartT>> Deployment::parts_for(const Member& member,
                                                                const HeldStage& stage) const {
  constexpr std::size_t kMostHolders = 3;
  const double least_rate = listing_.hub ? 0 : member.links.at(0).link.bytes_per_s;
  std::multimap<double, const Member*, std::greater<>> peers;
  for (const auto& [id, measured] : member.links) {
    const Member* peer =
        id == 0 || measured.link.bytes_per_s <= least_rate ? nullptr : &roster_.members().at(id);
    if (peer != nullptr && peer->serving && peer->serving->group.empty())
      peers.emplace(measured.link.bytes_per_s, peer);
  }
  std::map<model::Part, std::vector<std::string>> holders;
  for (const auto& [rate, peer] : peers) {
    for (const model::Part& part : listing_.shape.parts(peer->serving->layers)) {
      if (holders[part].size() < kMostHolders) holders[part].push_back(peer->join.peer_address);
    }
  }
  std::vector<std::unique_ptr<wire::PartT>> parts;
  for (const model::Part& part : listing_.shape.parts(stage.layers))
    parts.emplace_back(std::make_unique<wire::PartT>(listing_.parts.at(part)))->holders = holders[part];
  return parts;
}

void Deployment::warn_of_drainers() {
  for (const auto& [id, member] : roster_.members()) {
    if (!member.draining || !member.serving) continue;
    roster_.record(
        "draining", member.name,
        std::format("no other worker can take layers [{}, {}), so the model stops being served once its "
                    "running requests have ended",
                    member.serving->layers.begin, member.serving->layers.end));
  }
}

void Deployment::prepare(const std::vector<MemberId>& members, HeldStage stage) {
  const auto all_have_it = [&](std::optional<HeldStage> Member::* place) {
    return std::ranges::all_of(members, [&](MemberId id) {
      const std::optional<HeldStage>& held = roster_.members().at(id).*place;
      return held && held->layers == stage.layers && held->context_tokens >= stage.context_tokens &&
             held->group == stage.group && held->share.weights == stage.share.weights &&
             !(roster_.members().at(id).exceeds_allotment(*held) && held->kv_blocks > stage.kv_blocks);
    });
  };
  if (all_have_it(&Member::next)) return;
  std::vector<std::string> addresses;
  for (const MemberId id : members) {
    if (const std::optional<HeldStage>& unwanted = roster_.members().at(id).next) unload(unwanted->id);
    addresses.push_back(roster_.members().at(id).join.peer_address);
  }
  if (stage.layers.empty() || all_have_it(&Member::serving)) return;
  stage.id = next_stage_++;
  const cluster::Footprint& model = target_context_.model;
  const auto part_of = [](std::uint64_t bytes, double part) {
    return static_cast<std::uint64_t>(static_cast<double>(bytes) * part);
  };
  for (const MemberId id : members) {
    const cluster::MemberPart part = model.sharing.part_of(stage.share);
    stage.weight_bytes = part_of(listing_.shape.weight_bytes(stage.layers), part.weights);
    stage.cache_bytes = part_of(model.cache_bytes(stage.layers, stage.kv_blocks, stage.sequences), part.kv);
    stage.device_bytes = stage.weight_bytes + stage.cache_bytes + stage.added_bytes - stage.host_bytes;
    wire::AssignT assign;
    assign.stage = stage.id;
    assign.begin = stage.layers.begin;
    assign.end = stage.layers.end;
    assign.kv_blocks = stage.kv_blocks;
    assign.weight_bytes = stage.weight_bytes;
    assign.cache_bytes = stage.cache_bytes;
    assign.sequences = stage.sequences;
    assign.host_expert_layers = stage.host_expert_layers;
    assign.expert_cache_bytes = stage.expert_cache_bytes;
    assign.device_bytes = stage.device_bytes;
    assign.host_bytes = stage.host_bytes;
    assign.context = stage.context_tokens;
    assign.mtp = options_.scheduling.drafter == schedule::Drafter::kMtp;
    assign.parts = parts_for(roster_.members().at(id), stage);
    listing_.put_source(assign);
    assign.share = wire::message_for(stage.share);
    if (assign.share) assign.members = addresses;
    Member& member = roster_.members().at(id);
    member.next = stage;
    member.send(std::move(assign));
    ++stage.share.member;
  }
}

void Deployment::prepared(Member& member, const wire::PreparedT& prepared) {
  if (!member.next || member.next->id != prepared.stage) return;
  member.next->readiness = prepared.readiness;
  member.fetched_bytes += prepared.fetched_bytes;
  advance();
}

void Deployment::advance() {
  if (target_.empty()) return;
  std::vector<std::pair<Member*, std::optional<HeldStage>>> replacements;
  for (auto& [id, member] : roster_.members()) {
    if (!member.next) continue;
    if (!member.next->readiness) return;
    if (member.next->readiness == wire::Readiness::NeedsRoom)
      replacements.emplace_back(&member, std::nullopt);
  }
  if (!replacements.empty()) {
    for (const auto& [member, none] : replacements) member->next->readiness.reset();
    // The room may be another model's to give, which may be waiting for room from this one.
    for (auto& [id, member] : roster_.members()) {
      if (member.serving && member.exceeds_allotment(*member.serving))
        replacements.emplace_back(&member, std::nullopt);
    }
    return retire(replacements);
  }

  std::vector<std::string> holdings;
  for (auto& [id, member] : roster_.members()) {
    const auto placement = target_.find(id);
    if (placement == target_.end()) {
      if (member.serving && !member.draining) replacements.emplace_back(&member, std::nullopt);
      continue;
    }
    HeldStage& stage = member.next ? *member.next : *member.serving;
    stage.pipeline = placement->second.pipeline;
    std::vector<std::string> names{member.name};
    for (std::size_t i = 1; i < stage.group.size(); ++i)
      names.push_back(roster_.members().at(stage.group[i]).name);
    if (stage.share.member == 0)
      holdings.push_back(
          std::format("{} [{}, {})", join(names, " + "), stage.layers.begin, stage.layers.end));
    if (member.next) replacements.emplace_back(&member, std::exchange(member.next, {}));
  }
  target_.clear();
  if (const int tokens = target_context_.tokens; std::exchange(context_, target_context_).tokens != tokens) {
    log::info("the context is {} tokens{}", tokens,
              tokens < options_.context_tokens
                  ? std::format("; the workers lack the memory for the model's {}", options_.context_tokens)
                  : "");
  }
  const bool is_new = !replacements.empty();
  if (is_new) {
    roster_.record("planned", "", join(holdings, ", "));
    choice_ = target_choice_;
  }
  retire(replacements);
  if (is_new && !choice_.empty() && flow_ && flow_->plan.predicted && roster_.members().size() > 1) {
    log::info("expect {:.0f} tokens/s for one stream and {:.0f} at full load: {}",
              flow_->plan.predicted->single_stream_tokens_per_s, flow_->plan.predicted->decode_tokens_per_s,
              choice_);
  }
  ask();
}

void Deployment::retire(const std::vector<std::pair<Member*, std::optional<HeldStage>>>& replacements) {
  for (const auto& [member, stage] : replacements) {
    if (member->serving) member->send(wire::UnloadT{.stage = member->serving->id});
    roster_.set_serving(*member, stage);
  }
  reroute();
}

void Deployment::dismiss_drained() {
  for (auto& [id, member] : roster_.members()) {
    if (!member.draining) continue;
    const bool routed = flow_ && std::ranges::count(flow_->view.members, id) > 0;
    if (member.serving && (routed || requests_.scheduler().use(member.serving->id).running > 0)) continue;
    member.line->send_last(wire::message_of(wire::DismissT{}));
    roster_.remove(MemberId{id}, "left", "it has drained");
    cluster_changed();
    return dismiss_drained();
  }
}

std::string Deployment::state() const {
  if (flow_) return "serving";
  if (unfit_) return "unavailable";
  return target_.empty() && !has_served_ ? "waiting" : "loading";
}

std::string Deployment::detail() const {
  if (!target_.empty())
    return flow_ ? "workers are preparing a new plan" : "workers are loading their layers";
  if (flow_) return {};
  if (unfit_) return *unfit_;
  return awaited().value_or(has_served_ ? "no route covers every layer; replanning"
                                        : "measuring the workers");
}

}  // namespace millrace::coordinator
