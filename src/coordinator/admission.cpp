#include "coordinator/admission.h"

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "wire/address.h"

namespace millrace::coordinator {
namespace {

constexpr std::size_t kMaxNameBytes = 100;
// A worker that was lost kFlappingLosses times or more within kFlapWindowS is on probation when it joins
// again, for kProbationForLossS for each loss.
constexpr int kFlappingLosses = 3;
constexpr double kFlapWindowS = 120;
constexpr double kProbationForLossS = 5;

bool is_taken(const Cluster& cluster, const std::string& name) {
  const auto has_it = [&](const auto& entry) { return lower(entry.second.name) == lower(name); };
  return lower(name) == "coordinator" || std::ranges::any_of(cluster.workers, has_it);
}

}  // namespace

WorkerId find_predecessor(const Cluster& cluster, const wire::JoinT& join) {
  WorkerId namesake = 0;
  for (const auto& [id, worker] : cluster.workers) {
    if (worker.join.instance == join.instance) return id;
    if (worker.is_absent() && lower(worker.name) == lower(join.name)) namesake = id;
  }
  return namesake;
}

std::optional<wire::RefusedT> find_objection(const Cluster& cluster, const wire::JoinT& join) {
  const auto refuse = [](std::string reason, bool may_retry = false) {
    return wire::RefusedT{.reason = std::move(reason), .may_retry = may_retry};
  };
  if (join.protocol != wire::kProtocol) {
    return refuse(std::format("it runs Millrace {} (protocol {}) and the coordinator runs {} (protocol {})",
                              join.version.substr(0, 20), join.protocol, version(), wire::kProtocol));
  }
  if (trim(join.name).empty() || join.name.size() > kMaxNameBytes || printable(join.name) != join.name)
    return refuse(std::format("--name takes 1 to {} bytes, without control characters", kMaxNameBytes));
  if (join.name_is_chosen && is_taken(cluster, join.name))
    return refuse(std::format("the name \"{}\" is in use; choose another with --name", join.name), true);
  if (std::cmp_greater_equal(cluster.workers.size(), cluster::kMaxMachines))
    return refuse(std::format("the cluster is at its limit of {} workers", cluster::kMaxMachines), true);
  const auto differs = [&](const auto& entry) {
    return !entry.second.join.only_drafts && entry.second.join.timed != join.timed;
  };
  if (!join.only_drafts && std::ranges::any_of(cluster.workers, differs))
    return refuse("timed workers and real ones cannot be in one cluster", true);
  if (std::ranges::any_of(join.stages, [](const auto& kept) { return !kept->assign; }))
    return refuse("it described its stages wrongly");
  try {
    wire::Address::parse(join.peer_address, "--advertise");
  } catch (const InputError& error) {
    return refuse(error.what());
  }
  return std::nullopt;
}

std::string choose_name(const Cluster& cluster, const wire::JoinT& join) {
  std::string name = join.name;
  for (int suffix = 2; is_taken(cluster, name); ++suffix) name = std::format("{}-{}", join.name, suffix);
  return name;
}

double probation_s(const Cluster& cluster, const std::string& name) {
  const auto losses = std::ranges::count_if(cluster.events, [&](const Event& event) {
    return event.kind == "lost" && event.worker == name && event.time_s > cluster.now_s - kFlapWindowS;
  });
  return losses < kFlappingLosses ? 0 : kProbationForLossS * static_cast<double>(losses);
}

}  // namespace millrace::coordinator
