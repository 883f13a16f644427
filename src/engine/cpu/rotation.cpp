#include "engine/cpu/rotation.h"

#include <ggml.h>

#include <algorithm>
#include <cmath>

namespace millrace::engine::cpu {

Rotation::Rotation(const model::Shape& shape) : magnitude_(shape.rope.attention_factor) {
  if (shape.family->traits.positions == model::Positions::kLearned) return;
  const model::Rope& rope = shape.rope;
  // YaRN leaves the pairs before blend[0] unscaled, scales those after blend[1], and blends those between.
  float blend[2] = {0, 0};
  if (rope.extrapolation != 0) {
    ggml_rope_yarn_corr_dims(rope.dimensions, rope.original_context, rope.base, rope.beta_fast,
                             rope.beta_slow, blend);
    magnitude_ *= 1 - 0.1F * std::log(rope.frequency_scale);
  }
  for (int pair = 0; pair < rope.dimensions / 2; ++pair) {
    double frequency = std::pow(double{rope.base}, -2.0 * pair / rope.dimensions);
    if (!rope.frequency_factors.empty()) frequency /= rope.frequency_factors[pair];
    const float along = std::clamp((pair - blend[0]) / std::max(0.001F, blend[1] - blend[0]), 0.0F, 1.0F);
    frequencies_.push_back(frequency *
                           std::lerp(rope.frequency_scale, 1.0F, (1 - along) * rope.extrapolation));
  }
}

void Rotation::append(int position, std::vector<float>& table) const {
  const std::size_t pairs = frequencies_.size();
  table.resize(table.size() + 2 * pairs);
  float* cosines = table.data() + table.size() - 2 * pairs;
  for (std::size_t i = 0; i < pairs; ++i) {
    const float angle = static_cast<float>(position) * frequencies_[i];
    cosines[i] = std::cos(angle) * magnitude_;
    cosines[pairs + i] = std::sin(angle) * magnitude_;
  }
}

}  // namespace millrace::engine::cpu
