#include "coordinator/profiles.h"

namespace millrace::coordinator {
namespace {

using cluster::Profile;

constexpr double kNoise = 1.6;  // Two timings of one machine can differ by this factor.
constexpr std::size_t kMostPooled = 16;

bool within_noise(double ratio) { return ratio < kNoise && ratio > 1 / kNoise; }

bool is_alike(const Member& a, const Member& b) {
  const auto typical_s = [](const Profile& profile) { return profile.decode.at(16) + profile.prompt.at(32); };
  return !a.join.timed && a.profile->device == b.profile->device && a.join.kernels == b.join.kernels &&
         a.join.threads == b.join.threads && within_noise(typical_s(*a.profile) / typical_s(*b.profile));
}

// The sum of `profiles` times `weight`, at the points of the first.
std::shared_ptr<const Profile> combine(const std::vector<const Profile*>& profiles, double weight) {
  const auto result = std::make_shared<Profile>(*profiles.front());
  for (const auto curve : {&Profile::decode, &Profile::prompt, &Profile::embedding, &Profile::head}) {
    std::vector<cluster::Curve::Point> points = ((*result).*curve).points();
    for (auto& [tokens, seconds] : points) {
      seconds = 0;
      for (const Profile* profile : profiles) seconds += weight * (profile->*curve).at(tokens);
    }
    (*result).*curve = cluster::Curve(std::move(points));
  }
  for (const auto cost : {&Profile::context_s_per_token, &Profile::prompt_context_s}) {
    (*result).*cost = 0;
    for (const Profile* profile : profiles) (*result).*cost += weight * profile->*cost;
  }
  return result;
}

}  // namespace

void refine_profiles(const Roster& roster, Survey& survey) {
  for (int index = 0; index < survey.problem.cluster.size(); ++index) {
    const Member& member = roster.members().at(survey.members[index]);
    auto& profile = survey.problem.cluster.machine(index).profile;
    if (member.status.speed > 0 && !within_noise(member.status.speed)) {
      profile = combine({member.profile.get()}, 1 / member.status.speed);
      continue;
    }
    std::vector<const Profile*> alike;
    for (const MemberId id : survey.members) {
      const Member& other = roster.members().at(id);
      if (alike.size() < kMostPooled && is_alike(member, other)) alike.push_back(other.profile.get());
    }
    if (alike.size() > 1) profile = combine(alike, 1.0 / static_cast<double>(alike.size()));
  }
}

}  // namespace millrace::coordinator
