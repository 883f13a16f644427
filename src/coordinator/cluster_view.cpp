#include "coordinator/cluster_view.h"

#include <algorithm>

#include "wire/address.h"

namespace millrace::coordinator {
namespace {

// Without --memory, a CPU worker takes no more than the whole model with KV for this many tokens, or for two
// contexts: the prefix cache fills whatever it is given, and main memory has other users.
constexpr std::uint64_t kDefaultKvTokens = 65536;
// What handling a message costs at its two ends, beyond what a ping shows.
constexpr double kMessageS = 50e-6;
constexpr int kMostGroupFailures = 4;  // Lately. A worker whose groups keep breaking serves alone.
constexpr int kDefaultSequences = 16;  // Where each has a state.

// The members, itself among them, that share its machine and pass `test`.
template <typename Test>
std::vector<const wire::JoinT*> neighbours(const wire::JoinT& own, const Roster& roster, const Test& test) {
  std::vector<const wire::JoinT*> found;
  for (const auto& [id, member] : roster.members()) {
    const wire::JoinT& other = member.join;
    // Machines can share a name, but hardly a name and an address.
    if (other.host == own.host && !other.timed && test(other) &&
        wire::Address::parse(other.peer_address, "").host ==
            wire::Address::parse(own.peer_address, "").host) {
      found.push_back(&other);
    }
  }
  return found;
}

// Main memory that a GPU may put experts and snapshots in. GPUs that were not told how much share what is
// free.
std::uint64_t host_memory_of(const wire::JoinT& join, const Roster& roster, const cluster::Footprint& model) {
  if (join.timed || join.host_memory_bytes == 0) return 0;
  const auto shares = [](const wire::JoinT& other) {
    return other.host_memory_bytes > 0 && !other.host_memory_is_chosen;
  };
  const std::uint64_t parts = join.host_memory_is_chosen ? 1 : neighbours(join, roster, shares).size();
  const std::uint64_t offered = join.host_memory_bytes / parts;
  const cluster::Totals all = model.totals({0, model.layers});
  // Snapshots leave most of it to the machine's CPU worker, unless the GPU was told how much to take.
  const std::uint64_t for_snapshots = join.host_memory_is_chosen ? offered : offered / 4;
  return std::min(offered,
                  all.expert_bytes + std::min(for_snapshots, kMaxStageSequences * all.snapshot_bytes));
}

std::uint64_t memory_of(const Member& member, const Roster& roster, const plan::Problem& problem,
                        bool for_division) {
  const cluster::Footprint& model = problem.model;
  const wire::JoinT& join = member.join;
  std::uint64_t bytes = join.memory_bytes;
  if (!join.memory_is_chosen && !join.timed) {
    // Main memory is offered once, and a GPU that can use it has the first call.
    for (const wire::JoinT* gpu : neighbours(
             join, roster, [&](const auto& other) { return join.device == "cpu" && other.device != "cpu"; }))
      bytes -= std::min(bytes, gpu->unified ? gpu->memory_bytes : host_memory_of(*gpu, roster, model));
    bytes /= neighbours(join, roster, [&](const auto& other) {
               return other.device == join.device && !other.memory_is_chosen;
             }).size();
    if (join.device == "cpu" && !for_division) {
      const LayerRange all{0, model.layers};
      const std::uint64_t kv_tokens =
          std::max<std::uint64_t>(kDefaultKvTokens, 2ULL * problem.context_tokens);
      bytes = std::min(bytes, model.weight_bytes(all) +
                                  model.cache_bytes(all, kv_tokens / kKvBlockTokens, kDefaultSequences));
    }
  }
  return member.serving && !for_division ? std::max(bytes, member.serving->device_bytes) : bytes;
}

cluster::Host host_of(const Member& member, const Roster& roster, const cluster::Footprint& model) {
  if (member.host_bytes_per_s == 0) return {};
  const HeldStage stage = member.serving.value_or(HeldStage{});
  return {std::max(host_memory_of(member.join, roster, model), stage.host_bytes), member.host_bytes_per_s};
}

cluster::Link with_handling(cluster::Link link) {
  if (link.exists()) link.latency_s += kMessageS;
  return link;
}

}  // namespace

ClusterView take_view(const Roster& roster, const ViewTerms& terms,
                      const std::function<bool(const Member&)>& include) {
  ClusterView view;
  plan::Problem& problem = view.problem;
  problem.model = terms.model;
  problem.context_tokens = terms.context_tokens;
  problem.workload = terms.workload;
  problem.handling_s = kMessageS;

  std::vector<cluster::Machine> machines;
  for (const auto& [id, member] : roster.members()) {
    if (!member.is_measured() || (member.awaits_allotment && !terms.for_division) || !include(member))
      continue;
    view.members.push_back(id);
    machines.push_back(
        {.name = member.name,
         .type = member.name,
         .memory_bytes = std::max<std::uint64_t>(1, memory_of(member, roster, problem, terms.for_division)),
         .max_layers = member.join.max_layers > 0 ? std::optional(member.join.max_layers) : std::nullopt,
         .profile = member.profile,
         .host = host_of(member, roster, problem.model),
         .is_gpu = member.join.device != "cpu",
         // A side task would take a member that waits for its leader to be idle.
         .may_group = !member.join.timed && !member.join.harvests && member.failures < kMostGroupFailures &&
                      member.join.gpus < 2,
         .cache_factor = problem.model.cache_copies(member.join.gpus)});
    const auto placement = [&](const std::optional<HeldStage>& stage) {
      const auto takes_part = [&](MemberId other) {
        return roster.members().contains(other) && include(roster.members().at(other));
      };
      if (!stage || !std::ranges::all_of(stage->group, takes_part)) return plan::Placement{};
      if (stage->group.empty()) return plan::Placement{stage->layers, stage->pipeline};
      return plan::Placement{stage->layers, stage->pipeline, static_cast<int>(stage->id % INT32_MAX) + 1,
                             stage->share.weights[stage->share.member]};
    };
    view.serving.push_back(placement(member.serving));
    view.held.push_back(placement(member.next ? member.next : member.serving));
    const LayerRange kept{member.join.held_begin, member.join.held_end};
    if (view.held.back().layers.empty() && member.join.held_model == terms.model_hash && kept.begin >= 0 &&
        !kept.empty() && kept.end <= terms.model.layers) {
      view.held.back().layers = kept;
    }
  }

  problem.cluster = cluster::Cluster(std::move(machines));
  for (int from = 0; from < problem.cluster.size(); ++from) {
    const Member& member = roster.members().at(view.members[from]);
    problem.cluster.set_link(from, cluster::kCoordinator, with_handling(member.links.at(0).link));
    problem.cluster.set_link(cluster::kCoordinator, from, with_handling(member.links.at(0).link));
    for (int to = 0; to < problem.cluster.size(); ++to) {
      const auto measured = member.links.find(view.members[to]);
      if (measured != member.links.end())
        problem.cluster.set_link(from, to, with_handling(measured->second.link));
    }
  }
  return view;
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
