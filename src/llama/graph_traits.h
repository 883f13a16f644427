#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/group_share.h"

// What llama.cpp's own graph says about a model. Nothing here is written for any one architecture, and no
// weight is read.
namespace millrace::llama {

// A model without its weights or its tokenizer.
struct Outline {
  std::string file;    // The file's name, for messages.
  std::string header;  // The header of a single GGUF file that lists all of the model's tensors.
  std::uint64_t file_bytes = 0;
  int vocabulary = 0;
};

// Memory of which a part is stored in the KV type that the user chooses.
struct CacheSize {
  double kv_values = 0;
  double other_bytes = 0;
};

// A tensor that crosses a cut, laid out as [inner, tokens, outer] floats.
struct Crossing {
  std::int64_t inner = 0;
  std::int64_t outer = 0;
};

// One layer's cache sizes, and what crosses the cut before it.
struct Layer {
  std::string forbidden;            // Why no stage may begin here. Empty if one may.
  std::vector<Crossing> crossings;  // The tensors that a stage beginning at this layer receives.
  CacheSize per_token;
  CacheSize per_sequence;  // A window or a recurrent state.
  // The cache per token of context and per sequence, where each sequence reserves a cache as long as the
  // context.
  CacheSize per_sequence_token;
  CacheSize per_stage;
  int attention_width = 0;  // Query heads times their size.

  // The floats for each token that cross the cut before this layer.
  [[nodiscard]] int crossing_values() const;
};

// How the graph uses one of the file's tensors.
struct Weight {
  int layer = -1;  // The layer that owns the weight, or -1 if none does.
  // For a weight that no layer owns: a stage needs it if the stage holds any of these layers.
  std::vector<int> users;
  bool used = false;
  // The share of the weight that one token multiplies: 1 for a matrix, less for experts, 0 for anything else.
  double multiplied_share = 0;
  bool experts = false;
  bool any_type = false;  // Whether the weight is only multiplied or looked up, so that it can be quantized.
  bool mtp_only = false;
  // How a group splits the weight. If empty, every member holds it whole, unless `leader_only`.
  std::optional<Split> split;
  // Whether only a group's leader holds the values, and the other members hold zeros.
  bool leader_only = false;
};

// How a group can share the model's layers.
struct TensorSplit {
  std::string obstacle;  // Why a group cannot share the layers. Empty if it can.
  int most_members = 1;
  int attention_units = 0;  // The number of equal sets in which attention heads are shared out.
  int delta_units = 0;      // The number of equal sets in which a delta net's heads are shared out.
  bool whole_kv = false;    // Every member holds the whole cache, as with MLA.
};

// What planning and running need to know about a model, as read from llama.cpp's graph for it.
struct GraphTraits {
  std::string architecture;
  int width = 0;
  int context = 0;
  bool computes_window = false;
  // Sequences have windows or recurrent states, which only a snapshot can take back to an earlier token.
  bool needs_snapshots = false;
  // Whether sequences may share a batch. If false, llama.cpp computes the model correctly only one sequence
  // at a time.
  bool shares_batches = true;
  // Whether head sizes are multiples of 32 values, as a quantized cache needs.
  bool heads_fill_blocks = true;
  int batch_tokens = 0;  // The most tokens that a Runner takes at once.
  // Whether a multi-token prediction (MTP) layer follows the last layer, to make draft tokens.
  bool has_mtp = false;
  bool spans_gpus = false;        // llama.cpp can share each layer among the GPUs of one machine.
  bool has_latent_cache = false;  // All heads read the same keys, as with MLA.
  int delta_size =
      0;  // Each head of the delta rule has a square state of this size. 0 if there is no such rule.
  TensorSplit tensor_split;
  std::vector<Layer> layers;
  std::map<std::string, Weight> weights;  // The weights by name, without those that llama.cpp skips.
};

// These throw InputError naming the file if llama.cpp refuses the model. It may abort instead, so call them
// under require_survival() first, unless the outline has been through that.

// Finds a model's traits. Also throws InputError for a model that does not generate text token by token.
GraphTraits inspect(const Outline& outline);

// Every tensor that a model with the outline's keys may have, with its dimensions. The tensors that the
// outline lists are ignored.
std::map<std::string, std::array<std::int64_t, 4>> possible_tensors(const Outline& outline);

}  // namespace millrace::llama
