#include "coordinator/link_review.h"

namespace millrace::coordinator {
namespace {

constexpr double kClearFactor = 1.5;
constexpr std::size_t kSmallCluster = 8;  // All its links take under 20 s.

}  // namespace

bool LinkReview::advance(const Flow& flow) {
  auto& members = roster_.members();
  if (members.contains(from_) && members.at(from_).probing.contains(to_)) return false;
  from_ = 0;
  const auto id = [&](int machine) {
    return machine == cluster::kCoordinator ? 0 : flow.view.members[machine];
  };
  std::vector<std::pair<MemberId, MemberId>> links;
  for (const plan::Edge& edge : flow.plan.edges) {
    if (edge.route_share <= 0) continue;
    auto& [from, to] = links.emplace_back(id(edge.from), id(edge.to));
    if (from == 0) std::swap(from, to);  // The worker measures for both directions.
  }
  if (members.size() <= kSmallCluster) {
    for (const auto& [from, member] : members) {
      for (const auto& [to, measured] : member.links) {
        if (to != 0 && to != from && measured.link.exists()) links.emplace_back(from, to);
      }
    }
  }
  for (const auto& [from, to] : links) {
    if (!members.contains(from)) continue;
    Member& member = members.at(from);
    const auto measured = member.links.find(to);
    if (measured == member.links.end() || member.probing.contains(to)) continue;
    if (std::exchange(measured->second.reviewed, true)) continue;
    from_ = from;
    to_ = to;
    roster_.probe(member, to, false);
    return false;
  }
  return std::exchange(improved_, false);
}

bool LinkReview::take(Member& member, const wire::ProbedT& probed) {
  if (member.id != from_ || probed.peer != to_) return false;
  from_ = 0;
  // If the link broke meanwhile, this is the measurement that says whether it is back.
  if (!member.links.contains(to_) || !member.links.at(to_).link.exists()) return false;
  member.probing.erase(to_);
  const std::optional<cluster::Link> again = link_in(probed);
  if (!again) return true;
  cluster::Link& link = member.links.at(to_).link;
  improved_ |= again->bytes_per_s > kClearFactor * link.bytes_per_s ||
               again->latency_s < link.latency_s / kClearFactor;
  link.bytes_per_s = std::max(link.bytes_per_s, again->bytes_per_s);
  link.latency_s = std::min(link.latency_s, again->latency_s);
  return true;
}

}  // namespace millrace::coordinator
