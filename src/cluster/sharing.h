#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/group_share.h"
#include "cluster/profile.h"
#include "model/shape.h"

namespace millrace::cluster {

// One group member's weights, KV and work, each as a share of what a machine that holds the same layers alone
// would have.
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

  // Why no group can hold the model. Empty if one can.
  std::string obstacle = "nothing is known of its tensors";
  int most_members = 1;

  [[nodiscard]] MemberPart part_of(const GroupShare& share) const;

  // The profile of a group, whose members wait for each other in two all-reduces in every layer. Between any
  // two members, a message takes at most `latency_s`, and `byte_s` more for each byte.
  [[nodiscard]] Profile joint_profile(std::span<const Profile* const> members,
                                      const std::vector<int>& weights, double latency_s, double byte_s) const;

 private:
  // Tensors that are divided alike.
  struct Portion {
    Split split;  // If the split has no segments, every member holds the tensors whole.
    std::int64_t block = 1;
    double bytes = 0;  // `bytes`, `layer_work` and `head_work` are each a share of the model's total.
    double layer_work = 0;
    double head_work = 0;

    [[nodiscard]] double part(const GroupShare& share) const;
  };

  std::vector<Portion> portions_;
  llama::TensorSplit tensor_split_;
  double row_bytes_ = 0;
  double logit_bytes_ = 0;
};

}  // namespace millrace::cluster
