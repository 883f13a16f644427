#include "coordinator/roster.h"

#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "wire/address.h"

namespace millrace::coordinator {
namespace {

constexpr std::size_t kMaxNameBytes = 100;
constexpr std::size_t kMaxEvents = 100;
constexpr double kFlapWindowS = 120;
constexpr double kMeasuringPatienceS = 30;

}  // namespace

std::optional<cluster::Link> link_in(const wire::ProbedT& probed) {
  const bool sensible = std::isnormal(probed.bytes_per_s) && probed.bytes_per_s > 0 &&
                        probed.latency_s >= 0 && probed.latency_s < 60;
  if (!probed.error.empty() || !sensible) return std::nullopt;
  return cluster::Link{probed.bytes_per_s, probed.latency_s};
}

bool Roster::name_is_taken(const std::string& name) const {
  return lower(name) == "coordinator" || std::ranges::any_of(members_, [&](const auto& entry) {
           return lower(entry.second.name) == lower(name);
         });
}

std::optional<wire::RefusedT> Roster::objection(const wire::JoinT& join) const {
  const auto refuse = [](std::string reason, bool may_retry = false) {
    return wire::RefusedT{.reason = std::move(reason), .may_retry = may_retry};
  };
  if (join.protocol != wire::kProtocol) {
    return refuse(std::format("it runs Millrace {} (protocol {}) and the coordinator runs {} (protocol {})",
                              join.version.substr(0, 20), join.protocol, version(), wire::kProtocol));
  }
  if (trim(join.name).empty() || join.name.size() > kMaxNameBytes || printable(join.name) != join.name) {
    return refuse(std::format("--name takes 1 to {} bytes, without control characters", kMaxNameBytes));
  }
  if (join.name_is_chosen && name_is_taken(join.name)) {
    return refuse(std::format("the name \"{}\" is in use; choose another with --name", join.name), true);
  }
  if (std::cmp_greater_equal(members_.size(), cluster::kMaxMachines)) {
    return refuse(std::format("the cluster is at its limit of {} workers", cluster::kMaxMachines));
  }
  if (!members_.empty() && members_.begin()->second.join.timed != join.timed) {
    return refuse("timed workers and real ones cannot be in one cluster");
  }
  try {
    wire::Address::parse(join.peer_address, "--advertise");
  } catch (const InputError& error) {
    return refuse(error.what());
  }
  return std::nullopt;
}

Member* Roster::admit(std::unique_ptr<Line> line, wire::JoinT join) {
  if (const auto refusal = objection(join)) {
    record("refused", join.name.substr(0, kMaxNameBytes), refusal->reason);
    line->send_last(wire::message_of(*refusal));
    return nullptr;
  }
  std::string name = join.name;
  for (int suffix = 2; name_is_taken(name); ++suffix) name = std::format("{}-{}", join.name, suffix);

  const double now_s = environment_.now_s();
  std::erase_if(recent_losses_, [&](const auto& loss) { return loss.first < now_s - kFlapWindowS; });
  const auto losses = std::ranges::count(recent_losses_, name, [](const auto& loss) { return loss.second; });
  record("joined", name, std::format("{} at {}; kernels: {}", join.device, join.peer_address, join.kernels));
  const MemberId id = next_id_++;
  return &(members_[id] = {.id = id,
                           .name = name,
                           .join = std::move(join),
                           .line = std::move(line),
                           .joined_s = now_s,
                           .trusted_s = losses < 3 ? 0 : now_s + 5.0 * losses});
}

void Roster::remove(MemberId id, const std::string& kind, const std::string& cause) {
  Member& member = members_.at(id);
  record(kind, member.name, cause);
  if (kind == "lost") recent_losses_.emplace_back(environment_.now_s(), member.name);
  set_serving(member, std::nullopt);
  members_.erase(id);
  for (auto& [other_id, other] : members_) {
    other.links.erase(id);
    other.probing.erase(id);
    other.unsettled.erase(id);
  }
}

Member* Roster::find_instance(std::uint64_t instance) {
  for (auto& [id, member] : members_) {
    if (member.join.instance == instance) return &member;
  }
  return nullptr;
}

Member* Roster::holder(StageId stage) { return const_cast<Member*>(std::as_const(*this).holder(stage)); }

const Member* Roster::holder(StageId stage) const {
  const auto found = holders_.find(stage);
  return found == holders_.end() ? nullptr : &members_.at(found->second);
}

void Roster::set_serving(Member& member, std::optional<HeldStage> stage) {
  if (member.leads()) holders_.erase(member.serving->id);
  member.serving = std::move(stage);
  if (member.leads()) holders_[member.serving->id] = member.id;
}

void Roster::measured(Member& member, const wire::MeasuredT& measured) {
  if (measured.max_batch_tokens < 1 ||
      !(measured.host_bytes_per_s >= 0 && measured.host_bytes_per_s < 1e15)) {
    throw Error("it reported impossible limits");
  }
  const std::string place = "its profile";
  member.profile = std::make_shared<cluster::Profile>(
      cluster::profile_from_json(parse_json(measured.profile, place), place));
  member.host_bytes_per_s = measured.host_bytes_per_s;
  member.max_batch_tokens = measured.max_batch_tokens;
  probe(member, 0, true);
  for (auto& [id, other] : members_) {
    if (id == member.id || !other.profile) continue;
    probe(member, id, true);
    probe(other, member.id, true);
  }
}

void Roster::probe(Member& from, MemberId to, bool planning_waits) {
  if (planning_waits) from.unsettled.insert(to);
  if (!from.probing.insert(to).second) return;
  from.send(wire::ProbeT{.peer = to, .address = to == 0 ? "" : members_.at(to).join.peer_address});
}

bool Roster::probed(Member& member, const wire::ProbedT& probed) {
  if (member.probing.erase(probed.peer) == 0) return false;
  const bool awaited = member.unsettled.erase(probed.peer) > 0;
  MeasuredLink& measured = member.links[probed.peer];
  if (const auto link = link_in(probed)) {
    measured = {*link};
    return true;
  }
  measured = {.error = probed.error.empty() ? "the measurement made no sense" : probed.error};
  if (awaited) {
    log::warning("{} cannot reach {}: {}", member.name,
                 probed.peer == 0 ? "the coordinator" : members_.at(probed.peer).name, measured.error);
  }
  return awaited;
}

void Roster::link_broke(Member& from, const Member& to, const std::string& error) {
  from.links[to.id] = {.error = error};
  probe(from, to.id, true);
}

void Roster::probe_broken_links() {
  for (auto& [id, member] : members_) {
    for (const auto& [to, measured] : member.links) {
      if (!measured.link.exists()) probe(member, to, false);
    }
  }
}

bool Roster::is_settling() const {
  return is_measuring() || std::ranges::any_of(members_, [](const auto& entry) {
           return entry.second.awaits_allotment && entry.second.is_measured();
         });
}

bool Roster::is_measuring() const {
  return std::ranges::any_of(members_, [now_s = environment_.now_s()](const auto& entry) {
    const Member& member = entry.second;
    return !member.unsettled.empty() || (!member.profile && now_s < member.joined_s + kMeasuringPatienceS);
  });
}

void Roster::record(const std::string& kind, const std::string& worker, const std::string& detail) {
  log::write(
      kind == "lost" || kind == "refused" || kind == "draining" ? log::Level::kWarning : log::Level::kInfo,
      std::format("{}{}{}: {}", worker, worker.empty() ? "" : " ", kind, detail));
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  events_.push_back({now.count(), kind, worker, detail});
  if (events_.size() > kMaxEvents) events_.pop_front();
}

}  // namespace millrace::coordinator
