#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/types.h"
#include "cluster/sharing.h"
#include "model/kv_type.h"

namespace millrace::cluster {

// Of one layer, or summed over several.
struct Totals {
  std::uint64_t weight_bytes = 0;
  std::uint64_t kv_bytes = 0;        // For each token.
  std::uint64_t state_bytes = 0;     // For each sequence: windows, recurrent states and their snapshots.
  std::uint64_t fixed_bytes = 0;     // Caches of neither kind.
  std::uint64_t expert_bytes = 0;    // Among the weights.
  std::uint64_t snapshot_bytes = 0;  // Among the state's. Those that lie in main memory, whatever the device.
  // A profile describes the model's mean layer. These are multiples of its time without context, and for
  // context.
  double work = 1;
  double attention = 1;

  bool operator==(const Totals&) const = default;
};

struct LayerFootprint {
  Totals size;
  std::uint64_t activation_bytes = 0;  // One token at the cut before it, in 16 bits.
  std::string forbidden;               // Why there is no such cut; mostly empty.

  bool operator==(const LayerFootprint&) const = default;
};

// What one token takes on a device whose costs have not been measured. All but the head's are for the mean
// layer.
struct Arithmetic {
  double dense_bytes = 0;  // Read by every batch.
  double expert_bytes = 0;
  double active_share = 1;  // Of those, by one token.
  double active_experts = 0;
  double parameters = 0;   // That it is multiplied by.
  double state_bytes = 0;  // Read by each sequence.
  double kv_bytes = 0;
  double attention_width = 0;  // Query heads times their size.
  double head_bytes = 0;
  double head_parameters = 0;

  // A small batch reads only the experts that its tokens choose.
  [[nodiscard]] double read_share(double tokens) const;
};

// What a model asks of machines and links, layer by layer.
class Footprint {
 public:
  Footprint() = default;
  // `token_bytes` is what a stage needs for each token besides its layers' KV.
  explicit Footprint(std::vector<LayerFootprint> each, std::vector<model::SharedWeights> shared = {},
                     std::uint64_t token_bytes = 0);

  std::string name;
  std::string weight_type;
  int layers = 0;
  int activation_bits = 16;  // Of each value that crosses a link.
  bool needs_snapshots = false;
  bool spans_gpus = true;      // The GPUs of one machine can share each of its layers.
  bool mirrors_cache = false;  // Each of them then holds the whole cache.
  // A GPU attends over a quantized cache through copies of one layer's keys and values. This is what the
  // copies for the longest sequence take beyond its usual working memory.
  std::uint64_t gathered_bytes = 0;
  Arithmetic arithmetic;
  Sharing sharing;

  // As a profile names its model.
  [[nodiscard]] std::string typed_name() const { return name + " " + weight_type; }

  [[nodiscard]] double cache_copies(int gpus) const { return mirrors_cache && gpus > 1 ? gpus : 1; }

  // Its weight_bytes are the layers' own.
  [[nodiscard]] Totals totals(LayerRange range) const;
  // With the embedding, the head and any other shared weights that the range needs.
  [[nodiscard]] std::uint64_t weight_bytes(LayerRange range) const;
  [[nodiscard]] std::uint64_t cache_bytes(LayerRange range, std::int64_t kv_blocks, int sequences) const;
  // At the model's two ends, it is that of a usual cut.
  [[nodiscard]] std::uint64_t activation_bytes(int cut = 0) const;

  // The layers before which it may be cut, rising, from 0 to `layers`.
  [[nodiscard]] const std::vector<int>& cuts() const { return cuts_; }
  [[nodiscard]] bool may_cut(int layer) const { return layer == layers || each_[layer].forbidden.empty(); }
  [[nodiscard]] const std::string& why_no_cut(int layer) const { return each_[layer].forbidden; }
  [[nodiscard]] int cut_at_or_before(int layer) const;
  [[nodiscard]] int cut_after(int layer) const;

  // Whether what a range takes depends only on its size and on which of the model's ends it has.
  [[nodiscard]] bool is_uniform() const { return uniform_; }

 private:
  std::vector<LayerFootprint> each_;
  std::vector<Totals> before_;  // The sum of the layers before each.
  std::vector<model::SharedWeights> shared_;
  std::vector<int> cuts_;
  std::uint64_t token_bytes_ = 0;
  std::uint64_t usual_activation_bytes_ = 0;
  bool uniform_ = true;
};

// Some models reserve for each sequence a cache as long as the `context`.
Footprint footprint_of(const model::Shape& shape, model::KvType kv_type, int context);

}  // namespace millrace::cluster
