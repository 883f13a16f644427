#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/types.h"
#include "cluster/sharing.h"
#include "model/kv_type.h"

namespace millrace::cluster {

// The memory and work of one layer, or their sums over several layers.
struct Totals {
  std::uint64_t weight_bytes = 0;
  std::uint64_t kv_bytes = 0;  // The KV cache for each token.
  // The state for each sequence: sliding windows, recurrent states and their snapshots.
  std::uint64_t state_bytes = 0;
  std::uint64_t fixed_bytes = 0;   // Caches that grow with neither tokens nor sequences.
  std::uint64_t expert_bytes = 0;  // The part of `weight_bytes` that is experts.
  // The part of `state_bytes` that lies in main memory, whatever the device.
  std::uint64_t snapshot_bytes = 0;
  // A profile describes the model's mean layer. `work` is a multiple of that layer's time without context,
  // and `attention` is a multiple of its time for context.
  double work = 1;
  double attention = 1;

  bool operator==(const Totals&) const = default;
};

struct LayerFootprint {
  Totals size;
  std::uint64_t activation_bytes = 0;  // One token's 16-bit activations at the cut before this layer.
  std::string forbidden;               // Why the model cannot be cut before this layer. Empty if it can.

  bool operator==(const LayerFootprint&) const = default;
};

// The bytes and arithmetic that one token takes, for estimating a device whose costs have not been measured.
// All figures but the head's are for the mean layer.
struct Arithmetic {
  double dense_bytes = 0;  // The weights that every batch reads.
  double expert_bytes = 0;
  double active_share = 1;  // The share of `expert_bytes` that one token reads.
  double active_experts = 0;
  double parameters = 0;   // The number of parameters that one token is multiplied by.
  double state_bytes = 0;  // The state that each sequence reads.
  double kv_bytes = 0;
  double attention_width = 0;  // Query heads times their size.
  double head_bytes = 0;
  double head_parameters = 0;

  // The share of `expert_bytes` that a batch of `tokens` reads. A small batch reads only the experts that its
  // tokens choose.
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
  int activation_bits = 16;  // The width of each value that crosses a link.
  bool needs_snapshots = false;
  bool spans_gpus = true;      // The GPUs of one machine can share each of its layers.
  bool mirrors_cache = false;  // When a machine's GPUs share a layer, each GPU holds the whole cache.
  // A GPU attends over a quantized cache through copies of one layer's keys and values. This is what the
  // copies for the longest sequence take beyond its usual working memory.
  std::uint64_t gathered_bytes = 0;
  Arithmetic arithmetic;
  Sharing sharing;

  // The name and weight type, in the form that Profile::model has.
  [[nodiscard]] std::string typed_name() const { return name + " " + weight_type; }

  [[nodiscard]] double cache_copies(int gpus) const { return mirrors_cache && gpus > 1 ? gpus : 1; }

  // The totals over the range. Their weight_bytes count only the layers' own weights.
  [[nodiscard]] Totals totals(LayerRange range) const;
  // The range's weights, with the embedding, the head and any other shared weights that it needs.
  [[nodiscard]] std::uint64_t weight_bytes(LayerRange range) const;
  [[nodiscard]] std::uint64_t cache_bytes(LayerRange range, std::int64_t kv_blocks, int sequences) const;
  // The bytes of one token's activations at the cut before layer `cut`. At the model's two ends, this returns
  // the size at a usual cut.
  [[nodiscard]] std::uint64_t activation_bytes(int cut = 0) const;

  // The layers before which the model may be cut, rising from 0 to `layers`.
  [[nodiscard]] const std::vector<int>& cuts() const { return cuts_; }
  [[nodiscard]] bool may_cut(int layer) const { return layer == layers || each_[layer].forbidden.empty(); }
  [[nodiscard]] const std::string& why_no_cut(int layer) const { return each_[layer].forbidden; }
  [[nodiscard]] int cut_at_or_before(int layer) const;
  [[nodiscard]] int cut_after(int layer) const;

  // Whether what a range takes depends only on its size and on which of the model's ends it has.
  [[nodiscard]] bool is_uniform() const { return uniform_; }

 private:
  std::vector<LayerFootprint> each_;
  std::vector<Totals> before_;  // before_[i] is the sum over the layers before layer i.
  std::vector<model::SharedWeights> shared_;
  std::vector<int> cuts_;
  std::uint64_t token_bytes_ = 0;
  std::uint64_t usual_activation_bytes_ = 0;
  bool uniform_ = true;
};

// `context` is needed because some models reserve a cache of that length for each sequence.
Footprint footprint_of(const model::Shape& shape, model::KvType kv_type, int context);

}  // namespace millrace::cluster
