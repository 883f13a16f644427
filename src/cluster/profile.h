#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "base/json.h"

namespace millrace::cluster {

// Seconds as a function of a token count: straight lines from (0, 0) through the points, and in proportion
// to the last point beyond it. An empty curve is zero everywhere.
class Curve {
 public:
  struct Point {
    double tokens = 0;
    double seconds = 0;
    bool operator==(const Point&) const = default;
  };

  Curve() = default;
  // Sorts the points and drops any at zero tokens. Of two points with equal tokens, the first stays.
  explicit Curve(std::vector<Point> points);

  [[nodiscard]] double at(double tokens) const;
  // This curve with every dip filled and held level below its first point, so that a smaller batch never
  // costs more than a larger one, nor less than the smallest measured.
  [[nodiscard]] Curve monotone() const;
  [[nodiscard]] const std::vector<Point>& points() const { return points_; }
  [[nodiscard]] bool empty() const { return points_.empty(); }
  bool operator==(const Curve&) const = default;

 private:
  std::vector<Point> points_;
};

// One row of Helix's limits.csv.
struct StageLimits {
  std::int64_t kv_blocks = 0;
  int prompt_max_requests = 0;
  int decode_max_tokens = 0;
  bool operator==(const StageLimits&) const = default;
};

// What one model costs on one kind of machine.
struct Profile {
  std::string model;  // Its name and weight type, if known.
  std::string device;
  Curve decode;                    // ONE layer, by the number of single-token passes in the batch.
  Curve prompt;                    // ONE layer, by the tokens of a prompt that starts at position 0.
  double context_s_per_token = 0;  // ONE layer, added for each cached token that a decode pass attends to.
  double prompt_context_s = 0;  // ONE layer, added for each prompt token times each token cached before it.
  Curve embedding;              // Once a batch on the first stage, by tokens.
  Curve head;                   // Once a batch on the last stage, by tokens sampled.
  double batch_overhead_s = 0;  // Once a batch on every stage.
  double copy_s_per_byte = 0;   // On every stage, for each byte of activations in the batch.
  // limits[k - 1] is for k layers. If there are any limits, they replace memory sizes.
  std::vector<StageLimits> limits;
  double jitter = 0;  // The standard deviation of a batch's time, as a share of its mean.
  bool operator==(const Profile&) const = default;
};

// Returns the profile with every time `factor` times as long.
Profile slowed(Profile profile, double factor);

inline constexpr int kProfileVersion = 1;
inline constexpr double kMaxJitter = 1;
inline constexpr std::string_view kProfileFile = "profile.json";

Json profile_to_json(const Profile& profile);
// Safe on what a peer sends: throws InputError, led by `place`, unless every number is finite and in range.
Profile profile_from_json(const Json& json, std::string_view place);

// `folder` holds profile.json, or Helix's prompt_bs2time.csv, decode_bs2time.csv and limits.csv.
Profile read_profile(const fs::path& folder);
// Writes folder/profile.json. `plan --profiles DIR` looks for DIR/<machine type>/.
void write_profile(const fs::path& folder, const Profile& profile);

}  // namespace millrace::cluster
