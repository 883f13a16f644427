#include "plan/groups.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <map>
#include <numeric>

#include "cluster/helix_costs.h"
#include "plan/plan.h"

namespace millrace::plan {
namespace {

// Shares come in coarse steps, so that the noise of a measurement seldom changes a share and the weights that
// go with it.
constexpr int kSpeedSteps = 5;
constexpr int kMemorySteps = 12;
// Every all-reduce waits for the last member, and a slow member that is late loses far more than a fast one
// that takes a little extra. So a member that is half as fast gets two fifths as much.
constexpr double kSpeedPower = 1.25;
constexpr double kLeastGroupGain = 1.05;  // The speed-up for one stream that each further member must bring.
constexpr std::size_t kMostPartnersTried = 8;
// An estimate of the time that a GPU loses in each all-reduce, by stopping to copy its partial sum to main
// memory and the total back.
constexpr double kGpuSumS = 100e-6;

bool can_share(const Problem& problem, int index) {
  const cluster::Machine& machine = problem.cluster.machine(index);
  return machine.may_group && machine.profile && !cluster::HelixCosts::of(machine) &&
         problem.capacities.empty();
}

// Returns a link as slow as the worst between any two of `machines`. The link is absent if any two are not
// linked.
cluster::Link link_among(const cluster::Cluster& cluster, const std::vector<int>& machines) {
  cluster::Link worst{INFINITY, 0};
  for (const int from : machines) {
    worst.bytes_per_s = std::min(worst.bytes_per_s, cluster.machine(from).nic_bytes_per_s.value_or(INFINITY));
    for (const int to : machines) {
      if (from == to) continue;
      worst.bytes_per_s = std::min(worst.bytes_per_s, cluster.link(from, to).bytes_per_s);
      worst.latency_s = std::max(worst.latency_s, cluster.link(from, to).latency_s);
    }
  }
  return worst;
}

cluster::Profile profile_of(const Problem& problem, const Group& group) {
  std::vector<const cluster::Profile*> members;
  members.reserve(group.machines.size());
  for (const int machine : group.machines) members.push_back(problem.cluster.machine(machine).profile.get());
  const cluster::Link link = link_among(problem.cluster, group.machines);
  const bool has_gpu =
      std::ranges::any_of(group.machines, [&](int one) { return problem.cluster.machine(one).is_gpu; });
  const double latency_s = std::max(0.0, link.latency_s - problem.handling_s) + (has_gpu ? kGpuSumS : 0);
  return problem.model.sharing.joint_profile(members, group.shares, latency_s, 1 / link.bytes_per_s);
}

double token_s(const Problem& problem, const cluster::Profile& profile) {
  return problem.model.layers * profile.decode.at(1) + profile.embedding.at(1) + profile.head.at(1) +
         profile.batch_overhead_s;
}

template <typename Measure>
Group in_proportion(std::vector<int> machines, int steps, const Measure& measure) {
  std::ranges::sort(machines);
  const double most = measure(std::ranges::max(machines, {}, measure));
  Group group{machines};
  int divisor = 0;
  for (const int machine : machines) {
    group.shares.push_back(std::max(1, static_cast<int>(std::lround(steps * measure(machine) / most))));
    divisor = std::gcd(divisor, group.shares.back());
  }
  for (int& share : group.shares) share /= divisor;
  return group;
}

// The fastest machine that is left takes the partners that help it most, one at a time.
Groups form_groups(const Problem& problem, int size, bool must) {
  const cluster::Cluster& cluster = problem.cluster;
  const auto speed = [&](int machine) { return 1 / token_s(problem, *cluster.machine(machine).profile); };
  std::vector<int> left;
  for (int machine = 0; machine < cluster.size(); ++machine) {
    if (can_share(problem, machine)) left.push_back(machine);
  }
  std::ranges::stable_sort(left, std::greater{}, speed);
  Groups groups;
  while (!left.empty()) {
    const int first = left.front();
    left.erase(left.begin());
    Group group{{first}};
    for (double seconds = 1 / speed(first); std::ssize(group.machines) < size;) {
      std::vector<int> near = left;
      std::erase_if(near, [&](int other) { return !link_among(cluster, {first, other}).exists(); });
      std::ranges::stable_sort(near, {}, [&](int other) { return cluster.link(first, other).latency_s; });
      near.resize(std::min(near.size(), kMostPartnersTried));
      Group best;
      double best_s = must ? INFINITY : seconds / kLeastGroupGain;
      for (const int other : near) {
        std::vector<int> machines = group.machines;
        machines.push_back(other);
        if (!link_among(cluster, machines).exists()) continue;
        const Group larger = in_proportion(std::move(machines), kSpeedSteps,
                                           [&](int one) { return std::pow(speed(one), kSpeedPower); });
        if (const double larger_s = token_s(problem, profile_of(problem, larger)); larger_s < best_s) {
          best = larger;
          best_s = larger_s;
        }
      }
      if (best.machines.empty()) break;
      group = std::move(best);
      seconds = best_s;
      std::erase_if(left, [&](int machine) { return std::ranges::count(group.machines, machine) > 0; });
    }
    if (group.machines.size() > 1) groups.push_back(std::move(group));
  }
  std::ranges::sort(groups, {}, &Group::machines);
  return groups;
}

}  // namespace

Groups groups_in(const Layout& layout) {
  std::map<int, Group> numbered;
  for (int machine = 0; machine < std::ssize(layout); ++machine) {
    if (layout[machine].group == 0 || layout[machine].layers.empty()) continue;
    numbered[layout[machine].group].machines.push_back(machine);
    numbered[layout[machine].group].shares.push_back(layout[machine].share);
  }
  Groups groups;
  for (auto& [number, group] : numbered) {
    if (group.machines.size() > 1) groups.push_back(std::move(group));
  }
  std::ranges::sort(groups, {}, &Group::machines);
  return groups;
}

std::string objection_to(const Problem& problem, const Groups& groups) {
  const cluster::Sharing& sharing = problem.model.sharing;
  for (const Group& group : groups) {
    if (!sharing.obstacle.empty()) return "no group can hold this model: " + sharing.obstacle;
    if (std::ssize(group.machines) > sharing.most_members)
      return std::format("this model's heads are enough for groups of at most {}", sharing.most_members);
    for (const int machine : group.machines) {
      if (!can_share(problem, machine))
        return std::format("machine {} cannot be in a group", problem.cluster.name(machine));
    }
    if (!link_among(problem.cluster, group.machines).exists())
      return std::format("the members of {}'s group are not all linked",
                         problem.cluster.name(group.machines[0]));
  }
  return {};
}

Problem with_groups(Problem problem, const Groups& groups) {
  for (const Group& group : groups) {
    cluster::Machine joint = problem.cluster.machine(group.machines[0]);
    joint.profile = std::make_shared<cluster::Profile>(profile_of(problem, group));
    joint.host = {};
    joint.memory_bytes = UINT64_MAX;
    for (GroupShare share{group.shares}; share.member < share.members(); ++share.member) {
      cluster::Machine& member = problem.cluster.machine(group.machines[share.member]);
      const cluster::MemberPart part = problem.model.sharing.part_of(share);
      joint.memory_bytes =
          std::min(joint.memory_bytes,
                   static_cast<std::uint64_t>(static_cast<double>(member.memory_bytes) / part.weights));
      joint.cache_factor = std::max(joint.cache_factor, part.kv / part.weights);
      if (member.max_layers)
        joint.max_layers = std::min(*member.max_layers, joint.max_layers.value_or(INT32_MAX));
      if (member.price_per_hour && share.member > 0)
        joint.price_per_hour = joint.price_per_hour.value_or(0) + *member.price_per_hour;
      member.max_layers = 0;
    }
    problem.cluster.machine(group.machines[0]) = std::move(joint);
  }
  return problem;
}

Layout leaders_only(Layout layout, const Groups& groups) {
  for (Placement& placement : layout) placement = {placement.layers, placement.pipeline};
  for (const Group& group : groups) {
    for (const int machine : std::span(group.machines).subspan(1)) layout[machine] = {};
  }
  return layout;
}

Plan leaders_only(Plan plan) {
  for (const Group& group : groups_in(plan.layout())) {
    for (const int machine : std::span(group.machines).subspan(1)) plan.nodes[machine] = {};
  }
  return plan;
}

void spread_over_members(const Problem& problem, const Groups& groups, Plan& plan) {
  int number = 0;
  for (const Group& group : groups) {
    const Node stage = plan.nodes[group.machines[0]];
    number += stage.layers.empty() ? 0 : 1;
    for (GroupShare share{group.shares}; share.member < share.members(); ++share.member) {
      Node& node = plan.nodes[group.machines[share.member]] = stage;
      if (stage.layers.empty()) continue;
      node.group = number;
      node.share = group.shares[share.member];
      node.weight_bytes = static_cast<std::uint64_t>(static_cast<double>(stage.weight_bytes) *
                                                     problem.model.sharing.part_of(share).weights);
    }
  }
}

std::vector<Groups> propose_groups(const Problem& problem, int size) {
  const cluster::Sharing& sharing = problem.model.sharing;
  std::vector<Groups> proposals;
  const auto add = [&](const Groups& groups) {
    if (!groups.empty() && std::ranges::count(proposals, groups) == 0) proposals.push_back(groups);
  };
  if (!sharing.obstacle.empty()) return proposals;
  for (const int most : size > 0 ? std::vector{size} : std::vector{2, 4, kMaxGroupMembers}) {
    Groups groups = form_groups(problem, std::min(most, sharing.most_members), size > 0);
    add(groups);
    // Shares by speed may ask more of the fastest member than its memory holds.
    const auto memory = [&](int machine) {
      return static_cast<double>(problem.cluster.machine(machine).memory_bytes);
    };
    const auto whole = static_cast<double>(bytes_needed(problem, {0, problem.model.layers}));
    for (Group& group : groups) {
      if (memory(std::ranges::min(group.machines, {}, memory)) < whole)
        group = in_proportion(group.machines, kMemorySteps, memory);
    }
    add(groups);
  }
  return proposals;
}

std::string why_no_groups(const Problem& problem, int size) {
  if (!problem.model.sharing.obstacle.empty()) return problem.model.sharing.obstacle;
  if (size > 0 || form_groups(problem, 2, true).empty()) return "no two linked machines can be in one";
  return "no link is fast enough for two machines to gain by sharing each layer";
}

}  // namespace millrace::plan
