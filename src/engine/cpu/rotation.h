#pragma once

#include <vector>

#include "model/shape.h"

namespace millrace::engine::cpu {

// Rotary position angles, worked out once for each token rather than once in each layer.
class Rotation {
 public:
  explicit Rotation(const model::Shape& shape);

  [[nodiscard]] int dimensions() const { return 2 * static_cast<int>(frequencies_.size()); }
  // Appends dimensions() / 2 cosines and then as many sines.
  void append(int position, std::vector<float>& table) const;

 private:
  std::vector<float> frequencies_;
  float magnitude_;
};

}  // namespace millrace::engine::cpu
