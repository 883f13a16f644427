#include "cluster/sharing.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace millrace::cluster {
namespace {

constexpr int kSumsInLayer = 2;

double part_of_units(int units, const GroupShare& share) {
  return units > 0 ? static_cast<double>(share.of(units).size()) / units : 0;
}

}  // namespace

Sharing::Sharing(const model::Shape& shape)
    : obstacle(shape.traits.tensor_split.obstacle),
      most_members(shape.traits.tensor_split.most_members),
      tensor_split_(shape.traits.tensor_split),
      row_bytes_(static_cast<double>(sizeof(float)) * shape.traits.width),
      logit_bytes_(static_cast<double>(sizeof(float)) * shape.vocabulary) {
  if (!obstacle.empty()) return;
  std::map<std::pair<Split, std::int64_t>, Portion> alike;
  for (const model::Tensor& tensor : shape.tensors) {
    const auto found = shape.traits.weights.find(tensor.name);
    if (found == shape.traits.weights.end() || !found->second.used || found->second.mtp_only) continue;
    const llama::Weight& weight = found->second;
    const Portion kind{weight.split.value_or(Split{}), model::weight_type_info(tensor.type)->block_values};
    Portion& portion = alike.try_emplace({kind.split, kind.block}, kind).first->second;
    const auto bytes = static_cast<double>(tensor.bytes);
    portion.bytes += bytes;
    (weight.layer < 0 ? portion.head_work : portion.layer_work) += bytes * weight.multiplied_share;
  }
  for (auto& [kind, portion] : alike) portions_.push_back(std::move(portion));
  for (const auto field : {&Portion::bytes, &Portion::layer_work, &Portion::head_work}) {
    double total = 0;
    for (const Portion& portion : portions_) total += portion.*field;
    for (Portion& portion : portions_) portion.*field /= std::max(total, 1.0);
  }
}

double Sharing::Portion::part(const GroupShare& share) const {
  if (split.segments.empty()) return 1;
  return static_cast<double>(shard_of(split, share, block).size()) /
         static_cast<double>(std::reduce(split.segments.begin(), split.segments.end()));
}

MemberPart Sharing::part_of(const GroupShare& share) const {
  if (share.is_whole()) return {};
  MemberPart own{.weights = 0, .work = 0};
  for (const Portion& portion : portions_) {
    own.weights += portion.bytes * portion.part(share);
    own.work += portion.layer_work * portion.part(share);
  }
  if (!tensor_split_.whole_kv)
    own.kv = std::max(part_of_units(tensor_split_.attention_units, share),
                      part_of_units(tensor_split_.delta_units, share));
  return own;
}

Profile Sharing::joint_profile(std::span<const Profile* const> members, const std::vector<int>& weights,
                               double latency_s, double byte_s) const {
  const auto slowest = [&](const auto& seconds) {
    double most = 0;
    for (GroupShare share{weights}; share.member < share.members(); ++share.member)
      most = std::max(most, seconds(*members[share.member], share));
    return most;
  };
  // In an all-reduce, each member sends its whole partial sum to every other member.
  const double others = static_cast<double>(members.size()) - 1;
  const auto joint = [&](Curve Profile::* curve, double Portion::* work, int messages, double token_bytes) {
    std::set<double> sizes{1};
    for (const Profile* member : members) {
      for (const Curve::Point& point : (member->*curve).points()) sizes.insert(point.tokens);
    }
    // Past its last point a curve rises in proportion, which the latency does not.
    sizes.insert(std::max(*sizes.rbegin(), 1024.0));
    std::vector<Curve::Point> points;
    for (const double tokens : sizes) {
      double seconds = messages * (latency_s + tokens * token_bytes * byte_s);
      for (const Portion& portion : portions_) {
        if (work == nullptr || portion.*work == 0) continue;
        seconds += portion.*work * slowest([&](const Profile& member, const GroupShare& share) {
                     return portion.part(share) * (member.*curve).at(tokens);
                   });
      }
      points.push_back({tokens, seconds});
    }
    return Curve(std::move(points));
  };
  Profile profile = *members[0];
  profile.decode = joint(&Profile::decode, &Portion::layer_work, kSumsInLayer, others * row_bytes_);
  profile.prompt = joint(&Profile::prompt, &Portion::layer_work, kSumsInLayer, others * row_bytes_);
  profile.embedding = joint(&Profile::embedding, nullptr, 1, others * row_bytes_);
  profile.head = joint(&Profile::head, &Portion::head_work, 1, logit_bytes_ * others / (others + 1));
  for (const auto cost : {&Profile::context_s_per_token, &Profile::prompt_context_s}) {
    profile.*cost = slowest([&](const Profile& member, const GroupShare& share) {
      return part_of_units(tensor_split_.attention_units, share) * member.*cost;
    });
  }
  profile.batch_overhead_s += latency_s;
  return profile;
}

}  // namespace millrace::cluster
