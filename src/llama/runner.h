#pragma once

#include <ggml-backend.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/logits.h"
#include "base/segment.h"
#include "llama/graph_rewriter.h"
#include "llama/graph_traits.h"
#include "llama/group.h"

namespace millrace::llama {

// Fills `out` with a weight's bytes from `offset` on.
using ReadWeight = std::function<void(const std::string& name, std::uint64_t offset, std::span<char> out)>;

// Which layers a Runner holds, on which devices, and how large its caches are.
struct Settings {
  LayerRange layers;
  std::vector<ggml_backend_dev_t> gpus;  // None for the CPU. Several share each layer.
  int host_expert_layers = 0;  // On a GPU, how many of the last layers keep their experts in main memory.
  // GPU memory for caching the most recently used of the experts that are kept in main memory.
  std::uint64_t expert_cache_bytes = 0;
  // The most working memory to reserve on a GPU. With 0, memory is allocated as batches need it.
  std::uint64_t working_bytes = 0;
  int threads = 1;
  // Faster kernels for whatever the CPU computes. They must outlive the runner.
  const GraphRewriter* rewriter = nullptr;
  ggml_type kv_type = GGML_TYPE_F16;
  int context = 0;  // The most tokens in one sequence.
  int cells = 0;    // The most tokens in all sequences together.
  int slots = 1;    // The most sequences, up to kMaxStageSequences.
  // Set if the runner holds only a share of each layer. The group must outlive the runner.
  Group* group = nullptr;
  // Some models choose their RoPE factors by the context, and all stages must choose alike. So this is the
  // one that the server was asked for, whatever the memory allows. 0 means `context`.
  int rope_context = 0;
  // How many tokens' hidden states to keep for the MTP layer, which is run only if this is not 0. Only a last
  // stage that is not in a group may set it.
  int mtp_states = 0;
};

// The MTP layer's cache has room for this many draft tokens.
inline constexpr int kMostGuessedRows = 256;

// One token of a batch, as a Runner takes it.
struct Row {
  Token token = 0;
  int position = 0;  // The token's position, which must be the next one in its slot.
  int slot = 0;
  bool logits = false;
  float temperature = 1;  // The temperature for the shortlist of the token's logits. It must be above 0.
  int state = 0;          // The index at which the token's hidden state is kept for the MTP layer.
};

// Receives the logits of one of the rows. They are valid only until the handler returns.
using RowHandler = std::function<void(int row, const Logits& logits)>;

// The parts of a sequence's caches that cannot be cut back.
struct Snapshot {
  std::vector<char> bytes;
  // If set, the tensors' bytes are in this GPU tensor, and `bytes` has only the records of the cells.
  ggml_tensor* on_gpu = nullptr;
};

// Runs a range of layers of llama.cpp's graph, and holds only their weights and caches. One thread owns it.
// Calls throw Error if the device fails or is out of memory; the slots that they named must then be cleared.
class Runner {
 public:
  // `traits` must outlive the runner.
  Runner(const Outline& outline, const GraphTraits& traits, const Settings& settings, const ReadWeight& read);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // Runs the rows from `entry_layer` on. For each row, `in` has the Layer::crossing_values() of the entry
  // layer, and `out` those of the layer after the last. The last stage calls `on_logits` instead of filling
  // `out`, in order for the rows of any one slot. In a group, only the leader calls it.
  void run(std::span<const Row> rows, int entry_layer, std::span<const float> in, std::span<float> out,
           const RowHandler& on_logits);
  // Runs the rows like run(), but a GPU may still be at work on return. Then `out` is filled and `on_logits`
  // is called during some later call, at the latest in finish().
  void start(std::span<const Row> rows, int entry_layer, std::span<const float> in, std::span<float> out,
             const RowHandler& on_logits);
  void finish();

  // Runs the MTP layer. A row has the token that follows its position, and names the state that was computed
  // at that position, which the MTP layer's own state then replaces. A slot's MTP cache is first cut back to
  // the position of its first row.
  void run_mtp(std::span<const Row> rows, const RowHandler& on_logits);
  [[nodiscard]] int mtp_length(int slot) const;
  void shorten_mtp(int slot, int tokens);

  // llama.cpp moves a batch's recurrent states side by side, in the order of its rows. This gives the order
  // of the slots, as their indices, in which the fewest have to move.
  [[nodiscard]] std::vector<std::size_t> cheapest_order(std::span<const int> slots) const;

  // The rows take their cells, but nothing is computed. This is for timing a long context, and for making
  // room for write_segment().
  void pretend(std::span<const Row> rows);
  // Writes to all of the caches before timing. Memory that was never written is one shared page of zeros,
  // which would be read too fast.
  void touch_caches();

  void clear(int slot);
  // Takes a snapshot of the slot. `frequent` marks a snapshot that is taken at nearly every step; a GPU keeps
  // each slot's latest such snapshot in its own memory.
  void snapshot(int slot, Snapshot& into, bool frequent);
  // Makes slot `to` hold the first `tokens` tokens of slot `from`. `to` is either `from` itself or an empty
  // slot. If the model needs snapshots, `snapshot` is one that was taken at that length, or null for the
  // whole of `from`.
  void branch(int from, int to, int tokens, const Snapshot* snapshot);

  // Copies a segment's layers out of the slot. For a checkpoint of a model that needs snapshots, the slot
  // must end with the segment. A GPU copies other segments behind its work, and `then` is called during some
  // later call, at the latest in finish(). In a group, only the leader's bytes are of use.
  void read_segment(int slot, const Segment& segment, LayerRange layers,
                    const std::function<void(SegmentBytes)>& then);
  // Copies a segment into the cells that the slot has for it. Throws InputError if the bytes do not fit.
  void write_segment(int slot, const Segment& segment, const SegmentBytes& bytes);

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace millrace::llama
