#include "coordinator/survey.h"

#include <algorithm>

namespace millrace::coordinator {
namespace {

// Without --memory, a CPU worker takes no more than the whole model with KV for this many tokens: the prefix
// cache fills whatever it is given, and main memory has other users.
constexpr std::uint64_t kDefaultKvTokens = 65536;
// What handling a message costs at its two ends, beyond what a ping shows.
constexpr double kMessageS = 50e-6;

std::uint64_t memory_of(const Member& member, const Roster& roster, const plan::Problem& problem) {
  const cluster::Footprint& model = problem.model;
  std::uint64_t bytes = member.join.memory_bytes;
  if (!member.join.memory_is_chosen && !member.join.timed) {
    bytes /= std::ranges::count_if(roster.members(), [&](const auto& entry) {
      const wire::JoinT& other = entry.second.join;
      return other.host == member.join.host && other.device == member.join.device &&
             other.memory_is_chosen == member.join.memory_is_chosen && other.timed == member.join.timed &&
             // Machines can share a name, but hardly a name and an address.
             wire::Address::parse(other.peer_address, "").host ==
                 wire::Address::parse(member.join.peer_address, "").host;
    });
    const std::uint64_t kv_tokens = std::max<std::uint64_t>(kDefaultKvTokens, 4ULL * problem.context_tokens);
    if (member.join.device == "cpu") {
      bytes =
          std::min(bytes, model.weight_bytes({0, model.layers}) + kv_tokens * model.kv_bytes * model.layers);
    }
  }
  if (!member.serving) return bytes;
  const LayerRange layers = member.serving->layers;
  return std::max(
      bytes, model.weight_bytes(layers) + member.serving->kv_blocks * member.kv_block_bytes * layers.size());
}

cluster::Link with_handling(cluster::Link link) {
  if (link.exists()) link.latency_s += kMessageS;
  return link;
}

}  // namespace

Survey take_survey(const Roster& roster, const SurveyTerms& terms,
                   const std::function<bool(const Member&)>& include) {
  Survey survey;
  plan::Problem& problem = survey.problem;
  problem.model = plan::footprint_of(terms.shape);
  problem.context_tokens = terms.context_tokens;
  problem.workload = terms.workload;

  std::vector<cluster::Machine> machines;
  for (const auto& [id, member] : roster.members()) {
    if (!member.is_measured() || !include(member)) continue;
    problem.model.kv_bytes = (member.kv_block_bytes + kKvBlockTokens - 1) / kKvBlockTokens;
    survey.members.push_back(id);
    machines.push_back(
        {.name = member.name,
         .type = member.name,
         .memory_bytes = std::max<std::uint64_t>(1, memory_of(member, roster, problem)),
         .max_layers = member.join.max_layers > 0 ? std::optional(member.join.max_layers) : std::nullopt,
         .profile = member.profile});
    const auto placement = [](const std::optional<Stage>& stage) {
      return stage ? plan::Placement{stage->layers, stage->pipeline} : plan::Placement{};
    };
    survey.serving.push_back(placement(member.serving));
    survey.held.push_back(placement(member.next ? member.next : member.serving));
    const LayerRange kept{member.join.held_begin, member.join.held_end};
    if (survey.held.back().layers.empty() && member.join.held_model == terms.model_hash && kept.begin >= 0 &&
        !kept.empty() && kept.end <= terms.shape.layers) {
      survey.held.back().layers = kept;
    }
  }

  problem.cluster = cluster::Cluster(std::move(machines));
  for (int from = 0; from < problem.cluster.size(); ++from) {
    const Member& member = roster.members().at(survey.members[from]);
    problem.cluster.set_link(from, cluster::kCoordinator, with_handling(member.links.at(0).link));
    problem.cluster.set_link(cluster::kCoordinator, from, with_handling(member.links.at(0).link));
    for (int to = 0; to < problem.cluster.size(); ++to) {
      const auto measured = member.links.find(survey.members[to]);
      if (measured != member.links.end())
        problem.cluster.set_link(from, to, with_handling(measured->second.link));
    }
  }
  return survey;
}

bool covers(const plan::Layout& layout, int layers) {
  for (int layer = 0; layer < layers; ++layer) {
    if (std::ranges::none_of(layout, [&](const auto& placement) { return placement.layers.contains(layer); }))
      return false;
  }
  return true;
}

plan::Outcome score_remains(const plan::Problem& problem, plan::Layout layout) {
  if (!covers(layout, problem.model.layers)) return plan::NoFit{.message = "some layers have no worker"};
  plan::Outcome outcome = plan::score_layout(problem, layout);
  if (std::holds_alternative<plan::Plan>(outcome)) return outcome;
  for (plan::Placement& placement : layout) placement.pipeline = 0;
  return plan::score_layout(problem, layout);
}

}  // namespace millrace::coordinator
