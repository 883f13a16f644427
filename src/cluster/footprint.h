#pragma once

#include <cstdint>
#include <string>

#include "base/types.h"

namespace millrace::cluster {

// What a model asks of machines and links. plan::footprint_of() makes one from a model's shape.
struct Footprint {
  std::string name;
  int layers = 0;
  std::uint64_t layer_bytes = 0;  // The largest layer's weights.
  std::uint64_t embedding_bytes = 0;
  std::uint64_t head_bytes = 0;        // On a stage without the embedding.
  std::uint64_t tied_bytes = 0;        // What the embedding and the head share on a stage that has both.
  std::uint64_t kv_bytes = 0;          // One token in one layer.
  std::uint64_t activation_bytes = 0;  // One token between two stages.
  double layer_parameters = 0;         // Those that one token multiplies by.
  double active_share = 1;             // Those, as a share of the layer's: below 1 in a mixture of experts.
  double head_parameters = 0;
  int attention_width = 0;  // Query heads times their size.

  [[nodiscard]] std::uint64_t weight_bytes(LayerRange range) const {
    if (range.empty()) return 0;
    const bool first = range.begin == 0;
    const bool last = range.end == layers;
    return range.size() * layer_bytes + (first ? embedding_bytes : 0) + (last ? head_bytes : 0) -
           (first && last ? tied_bytes : 0);
  }
};

}  // namespace millrace::cluster
