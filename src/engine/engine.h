#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/logits.h"
#include "base/segment.h"
#include "llama/group.h"
#include "model/kv_type.h"
#include "model/model_file.h"

namespace millrace::engine {

using SequenceId = std::uint64_t;

using model::KvType;

// The most tokens, of all entries together, that one run() takes.
int max_batch_tokens(const model::Shape& shape, bool on_gpu);

// Consecutive tokens of one sequence.
struct BatchEntry {
  SequenceId sequence = 0;  // A sequence that the engine does not know has length 0.
  // The position of the first token, at most the sequence's length. The sequence's tokens from there on are
  // dropped. A model that needs snapshots can go back only to a snapshot's position.
  int position = 0;
  int tokens = 0;
  // The layer at which the tokens enter: any held layer with a cut before it. It stays the same for a
  // sequence's life.
  int layer = 0;
  std::span<const Token> token_ids;
  std::span<const float> activations;  // Past layer 0, a row of row_values(layer) for each token.
  int logit_rows = 0;                  // How many trailing tokens need logits. Ignored before the last stage.
  // For a new sequence that starts past position 0, the sequence whose first tokens it shares. `position` is
  // then limited as if the parent were going back to it.
  SequenceId parent = 0;
  // The positions at which to take snapshots, each just before this entry's token at that position.
  Snapshots snapshots{};
  // The temperature at which the entry's logits will be sampled. A wrong value costs only time.
  float temperature = 0;
  // In a model that needs snapshots, the checkpoints to copy out while the entry runs. Each ends just before
  // one of its tokens.
  std::span<const Segment> checkpoints;

  [[nodiscard]] float shortlist_temperature() const { return temperature > 1e-3F ? temperature : 1; }
};

// Receives logit row `row` of `batch[entry]`; each entry's rows come in order. The handler may change the
// logits, which are valid only until it returns. It must not call the engine.
using LogitsHandler = std::function<void(std::size_t entry, int row, const Logits& logits)>;

// What became of an entry once its logits were sampled.
struct Acceptance {
  int kept = 0;     // How many of the entry's leading tokens were accepted.
  Token next = 0;   // The token that follows the accepted ones, as far as is known.
  int guesses = 0;  // How many draft tokens are wanted after `next`.
};

// Chooses the next draft token for `batch[entry]` from the logits of the multi-token prediction (MTP) layer.
using GuessHandler = std::function<Token(std::size_t entry, const Logits& logits)>;

// A segment that an engine has copied out of a sequence.
struct CopiedSegment {
  SegmentName name;
  SegmentBytes bytes;
};

// Runs one range of a model's layers and keeps its KV. Not thread-safe: one thread owns it.
class Engine {
 public:
  virtual ~Engine() = default;

  // Returns each entry's activations (`tokens` rows), valid until the next run(). The engine that holds the
  // model's last layer calls `on_logits` instead, and the spans are empty.
  // A sequence may appear more than once, if each entry starts where the one before it ends.
  // Throws InputError, having changed nothing, for a bad entry or a lack of room; and Error if the device
  // fails, after which the batch's sequences must be released.
  virtual std::vector<std::span<const float>> run(std::span<const BatchEntry> batch,
                                                  const LogitsHandler& on_logits) = 0;

  // Runs a batch like run(), but a GPU may still be at work on return, so that the caller can get the next
  // batch ready. What run() would return goes to `then`. `on_logits` and `then` are called in order, during
  // this or a later call to the engine, at the latest in finish(). Until then the batch must stay valid, and
  // its sequences must not be released. Throws what run() throws, and an Error also loses the batches started
  // earlier.
  using Outputs = std::vector<std::span<const float>>;
  virtual void start(std::span<const BatchEntry> batch, const LogitsHandler& on_logits,
                     const std::function<void(const Outputs&)>& then) {
    then(run(batch, on_logits));
  }
  virtual void finish() {}
  // Whether a batch may be started before the last one is finished.
  [[nodiscard]] virtual bool works_ahead() const { return false; }

  // Makes draft tokens with the MTP layer, perhaps fewer than were wanted, or does nothing without such a
  // layer. Call this after every run(), with the same batch and an Acceptance for each entry.
  virtual void guess(std::span<const BatchEntry> /*batch*/, std::span<const Acceptance> /*acceptances*/,
                     const GuessHandler& /*choose*/) {}

  // Copies a segment of the layers that the sequence passes, for take_copies(). For a checkpoint, a model
  // that needs snapshots takes the sequence back to the segment's end, as an entry at that position would.
  // These three throw what run() throws.
  virtual void copy_out(SequenceId sequence, const Segment& segment) = 0;
  // Makes a sequence that has these tokens, and enters at `layer`. It has no KV until copy_in() has been
  // given all of its segments, in any order.
  virtual void reserve(SequenceId sequence, int layer, std::span<const Token> tokens) = 0;
  virtual void copy_in(SequenceId sequence, const Segment& segment, const SegmentBytes& bytes) = 0;
  // The copies that have been made since the last call. A GPU's may be complete only after finish().
  virtual std::vector<CopiedSegment> take_copies() = 0;

  // Whether enough blocks, and places for new sequences, are free. A fork shares its parent's whole blocks.
  [[nodiscard]] virtual bool has_room(std::span<const BatchEntry> batch) const = 0;
  [[nodiscard]] virtual int free_blocks() const = 0;
  // Lowers the limits on blocks and sequences. Main memory that was never used is then never taken.
  virtual void shrink(int /*kv_blocks*/, int /*sequences*/) {}
  virtual void release(SequenceId sequence) = 0;  // An unknown sequence is ignored.

  // The floats for each token at the cut before `layer`; 0 if there is no such cut within or just after its
  // layers.
  [[nodiscard]] virtual int row_values(int layer) const = 0;
  [[nodiscard]] virtual LayerRange layers() const = 0;
  // The kernels' names for display, as in Device::kernels.
  [[nodiscard]] virtual std::string kernels() const = 0;
};

// What load() is to hold of a model, and on which device.
struct Options {
  LayerRange layers;
  std::string device = "cpu";  // A Device::name.
  int threads = 1;
  // The KV cache's size in blocks. On a CPU only the touched memory is resident; on a GPU all of it is
  // reserved.
  int kv_blocks = 0;
  KvType kv_type = KvType::kAuto;
  int context = 0;  // The longest sequence, in tokens. 0 means the model's own context.
  int sequences = kMaxStageSequences;
  int host_expert_layers = 0;  // On a GPU, how many of the last layers keep their experts in main memory.
  // The tensor-parallel group, if any, which must outlive the engine. In a group, `model` is this member's
  // share, all members must get the same calls, and only the leader gets logits.
  llama::Group* group = nullptr;
  // Whether to run the MTP layer. Applies only if the model has one, this is the last stage, and there is no
  // group.
  bool mtp = false;
  // llama::Settings explains these three. All stages of a route must agree on `rope_context`.
  int rope_context = 0;
  std::uint64_t working_bytes = 0;
  std::uint64_t expert_cache_bytes = 0;
};

// Copies the range's weights into memory, with the embedding if it starts at layer 0 and the head if it ends
// the model; `model` is not used afterwards. Throws InputError for a bad option or a missing tensor,
// and Error if memory is short.
std::unique_ptr<Engine> load(const model::ModelFile& model, const Options& options);

}  // namespace millrace::engine
