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
  std::string file;    // For messages.
  std::string header;  // Of one GGUF file with all of the model's tensors.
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

struct Layer {
  std::string forbidden;            // Why no stage may begin here. Empty if one may.
  std::vector<Crossing> crossings;  // What such a stage receives.
  CacheSize per_token;
  CacheSize per_sequence;        // A window or a recurrent state.
  CacheSize per_sequence_token;  // Where each sequence reserves a cache as long as the context.
  CacheSize per_stage;
  int attention_width = 0;  // Query heads times their size.

  // Floats for each token, at the cut before it.
  [[nodiscard]] int crossing_values() const;
};

// How the graph uses one of the file's tensors.
struct Weight {
  int layer = -1;          // -1 if it is no layer's own.
  std::vector<int> users;  // If so: a stage needs it if it holds any of these layers.
  bool used = false;
  double multiplied_share = 0;  // By one token: 1 for a matrix, less for experts, 0 for anything else.
  bool experts = false;
  bool any_type = false;  // It is only multiplied or looked up, so it can be quantized.
  bool mtp_only = false;
  std::optional<Split> split;  // Without one, every member of a group holds it whole,
  bool leader_only = false;    // or else all but the leader hold zeros.
};

// How a group can share the model's layers.
struct Division {
  std::string obstacle;  // Why it cannot. Empty if it can.
  int most_members = 1;
  int attention_units = 0;  // Heads are shared out in this many equal sets,
  int delta_units = 0;      // and a delta net's in this many.
  bool whole_kv = false;    // Every member holds the whole cache, as with MLA.
};

struct Anatomy {
  std::string architecture;
  int width = 0;
  int context = 0;
  bool computes_window = false;
  // Sequences have windows or recurrent states, which only a snapshot can take back to an earlier token.
  bool needs_snapshots = false;
  bool shares_batches = true;  // Otherwise llama.cpp computes it wrongly unless sequences run one at a time.
  bool heads_fill_blocks = true;  // Of 32 values, as a quantized cache needs.
  int batch_tokens = 0;           // The most that a Runner takes at once.
  bool has_mtp = false;           // A layer after the last, which guesses further tokens.
  bool spans_gpus = false;        // llama.cpp can share each layer among the GPUs of one machine.
  bool has_latent_cache = false;  // All heads read the same keys, as with MLA.
  Division division;
  std::vector<Layer> layers;
  std::map<std::string, Weight> weights;  // By name. Without those that llama.cpp skips.
};

// These throw InputError naming the file if llama.cpp refuses the model. It may abort instead, so call them
// under require_survival() first, unless the outline has been through that.

// Also refuses a model that does not generate text token by token.
Anatomy inspect(const Outline& outline);

// Every tensor that a model with the outline's keys may have, with its dimensions. Its own tensors are
// ignored.
std::map<std::string, std::array<std::int64_t, 4>> possible_tensors(const Outline& outline);

}  // namespace millrace::llama
