#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/group_share.h"
#include "cluster/profile.h"
#include "model/shape.h"

namespace millrace::cluster {

// Each is a share of what a machine that holds the same layers alone would have.
struct MemberPart {
  double weights = 1;
  double kv = 1;
  double work = 1;
};

// What the members of a group each hold and compute of a model.
class Sharing {
 public:
  Sharing() = default;
  explicit Sharing(const model::Shape& shape);

  std::string obstacle = "nothing is known of its tensors";  // Why no group can hold it. Empty if one can.
  int most_members = 1;

  [[nodiscard]] MemberPart part_of(const GroupShare& share) const;

  // The costs of members that wait for each other twice in every layer. Between any two of them, a message
  // takes at most `latency_s`, and `byte_s` more for each byte.
  [[nodiscard]] Profile joint_profile(std::span<const Profile* const> members,
                                      const std::vector<int>& weights, double latency_s, double byte_s) const;

 private:
  // Tensors that are divided alike.
  struct Portion {
    Split split;  // No segments: every member holds them whole.
    std::int64_t block = 1;
    double bytes = 0;  // These are shares of their totals.
    double layer_work = 0;
    double head_work = 0;

    [[nodiscard]] double part(const GroupShare& share) const;
  };

  std::vector<Portion> portions_;
  llama::Division division_;
  double row_bytes_ = 0;
  double logit_bytes_ = 0;
};

}  // namespace millrace::cluster
