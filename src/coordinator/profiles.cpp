#include "coordinator/profiles.h"

#include <format>

namespace millrace::coordinator {
namespace {

using cluster::Profile;

constexpr double kNoise = 1.6;  // Two timings of one machine can differ by this factor.
constexpr std::size_t kMostPooled = 16;

bool is_alike(const Timing& a, const Timing& b) {
  const auto typical_s = [](const Timing& timing) {
    return (timing.profile->decode.at(16) + timing.profile->prompt.at(32)) / timing.speed;
  };
  const double ratio = typical_s(a) / typical_s(b);
  return !a.kind.empty() && a.kind == b.kind && ratio < kNoise && ratio > 1 / kNoise;
}

// Returns the mean of the profiles at their present speeds, for the batch sizes that the first profile has.
std::shared_ptr<const Profile> mean_of(const std::vector<const Timing*>& timings) {
  const auto count = static_cast<double>(timings.size());
  const auto result = std::make_shared<Profile>(*timings.front()->profile);
  for (const auto curve : {&Profile::decode, &Profile::prompt, &Profile::embedding, &Profile::head}) {
    std::vector<cluster::Curve::Point> points = ((*result).*curve).points();
    for (auto& [tokens, seconds] : points) {
      seconds = 0;
      for (const Timing* timing : timings)
        seconds += (timing->profile->*curve).at(tokens) / timing->speed / count;
    }
    (*result).*curve = cluster::Curve(std::move(points));
  }
  for (const auto cost : {&Profile::context_s_per_token, &Profile::prompt_context_s}) {
    (*result).*cost = 0;
    for (const Timing* timing : timings) (*result).*cost += timing->profile->*cost / timing->speed / count;
  }
  return result;
}

}  // namespace

std::shared_ptr<const Profile> refined_profile(const Timing& own, std::span<const Timing> all) {
  std::vector<const Timing*> alike;
  for (const Timing& other : all) {
    if (alike.size() < kMostPooled && is_alike(own, other)) alike.push_back(&other);
  }
  if (alike.empty()) alike.push_back(&own);
  return mean_of(alike);
}

void refine_profiles(const Cluster& cluster, ModelId model, ClusterView& view) {
  std::vector<Timing> timings;
  for (const WorkerId id : view.workers) {
    const wire::JoinT& join = cluster.workers.at(id).join;
    const ModelRecord& record = cluster.workers.at(id).models.at(model);
    timings.push_back({.profile = record.profile.get(), .speed = record.speed});
    if (!join.timed)
      timings.back().kind = std::format("{}/{}/{}", record.profile->device, join.kernels, join.threads);
  }
  for (int index = 0; index < view.problem.cluster.size(); ++index)
    view.problem.cluster.machine(index).profile = refined_profile(timings[index], timings);
}

}  // namespace millrace::coordinator
