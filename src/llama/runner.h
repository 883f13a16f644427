#pragma once

#include <ggml-backend.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/logits.h"
#include "base/types.h"
#include "llama/anatomy.h"
#include "llama/group.h"
#include "llama/tuning.h"

namespace millrace::llama {

// Fills `out` with a weight's bytes from `offset` on.
using ReadWeight = std::function<void(const std::string& name, std::uint64_t offset, std::span<char> out)>;

struct Settings {
  LayerRange layers;
  std::vector<ggml_backend_dev_t> gpus;  // None for the CPU. Several share each layer.
  int host_expert_layers = 0;  // On a GPU, so many of the last layers keep their experts in main memory.
  std::uint64_t expert_cache_bytes = 0;  // Of the GPU's memory, for those of them that were used last.
  std::uint64_t working_bytes =
      0;  // The most to reserve on a GPU. With 0, it is allocated as batches need it.
  int threads = 1;
  const Tuning* tuning = nullptr;  // For whatever the CPU computes. It must outlive the runner.
  ggml_type kv_type = GGML_TYPE_F16;
  int context = 0;         // Tokens in one sequence,
  int cells = 0;           // and in all together.
  int slots = 1;           // Sequences, up to kMaxStageSequences.
  Group* group = nullptr;  // If it holds only a share of each layer. It must outlive the runner.
  // Some models choose their RoPE factors by the context, and all stages must choose alike. So this is the
  // one that the server was asked for, whatever the memory allows. 0 means `context`.
  int rope_context = 0;
  // If not 0, it runs the model's MTP layer too, and keeps so many states for it. Only for a last stage, and
  // not in a group.
  int mtp_states = 0;
};

// The MTP layer's cache has room for this many guessed tokens.
inline constexpr int kMostGuessedRows = 256;

struct Row {
  Token token = 0;
  int position = 0;  // The next of its slot.
  int slot = 0;
  bool logits = false;
  float temperature = 1;  // For their shortlist; above 0.
  int state = 0;          // Where its state for the MTP layer is kept.
};

// Gets the logits of one of the rows, which are gone when it returns.
using RowHandler = std::function<void(int row, const Logits& logits)>;

// The parts of a sequence's caches that cannot be cut back.
struct Snapshot {
  std::vector<char> bytes;
  ggml_tensor* on_gpu = nullptr;  // If set, it has the tensors' part of them.
};

// Runs a range of layers of llama.cpp's graph, and holds only their weights and caches. One thread owns it.
// Calls throw Error if the device fails or is out of memory; the slots that they named must then be cleared.
class Runner {
 public:
  // The anatomy must outlive it.
  Runner(const Outline& outline, const Anatomy& anatomy, const Settings& settings, const ReadWeight& read);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // `in` and `out` have Layer::crossing_values() for each row, of the entry layer and of the layer after the
  // last. The last stage calls `on_logits` instead: for the rows of any one slot, in their order. Of a group,
  // only the leader does.
  void run(std::span<const Row> rows, int entry_layer, std::span<const float> in, std::span<float> out,
           const RowHandler& on_logits);
  // The same, but a GPU may still be at work when it returns. Then `out` is filled and `on_logits` is called
  // during some later call, at the latest in finish().
  void start(std::span<const Row> rows, int entry_layer, std::span<const float> in, std::span<float> out,
             const RowHandler& on_logits);
  void finish();

  // Runs the MTP layer. A row has the token that follows its position, and the state that was computed at
  // that position, which the layer's own replaces. What a slot had from its first row on is dropped.
  void run_mtp(std::span<const Row> rows, const RowHandler& on_logits);
  [[nodiscard]] int mtp_length(int slot) const;
  void shorten_mtp(int slot, int tokens);

  // llama.cpp moves a batch's recurrent states side by side, in the order of its rows. This gives the order
  // of the slots, as their indices, in which the fewest have to move.
  [[nodiscard]] std::vector<std::size_t> cheapest_order(std::span<const int> slots) const;

  // For timing a long context: the rows take their cells, but nothing is computed.
  void pretend(std::span<const Row> rows);
  // Memory that was never written is one shared page of zeros, which would be read too fast.
  void touch_caches();

  void clear(int slot);
  // One that is taken at nearly every step is `frequent`. A GPU keeps the latest such one of each slot
  // itself.
  void snapshot(int slot, Snapshot& into, bool frequent);
  // Makes `to` the first `tokens` of `from`. It is `from` itself or an empty slot. If the model needs
  // snapshots, `snapshot` is one that was taken at that length, or null for the whole of `from`.
  void branch(int from, int to, int tokens, const Snapshot* snapshot);

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace millrace::llama
