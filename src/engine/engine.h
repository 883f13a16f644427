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
#include "base/types.h"
#include "llama/group.h"
#include "model/kv_type.h"
#include "model/model_file.h"

namespace millrace::engine {

using SequenceId = std::uint64_t;

using model::KvType;

// The most tokens, of all entries together, that one run() takes.
int max_batch_tokens(const model::Shape& shape, bool on_gpu);

// Consecutive tokens of one sequence.
struct Entry {
  SequenceId sequence = 0;  // One that the engine does not know has length 0.
  // Of the first token; at most the sequence's length. What lay from there on is dropped. A model that needs
  // snapshots can go back only to one of them.
  int position = 0;
  int tokens = 0;
  int layer = 0;  // Where it enters: any held layer with a cut before it, and the same for a sequence's life.
  std::span<const Token> token_ids;
  std::span<const float> activations;  // Past layer 0, a row of row_values(layer) for each token.
  int logit_rows = 0;                  // How many trailing tokens need logits. Ignored before the last stage.
  // If a new sequence starts past position 0, the one whose first tokens it shares, by the same rule as going
  // back.
  SequenceId parent = 0;
  Snapshots snapshots{};  // To take, each just before the token of this entry that has its position.
  float temperature = 0;  // At which its logits will be sampled. A wrong one costs only time.

  [[nodiscard]] float shortlist_temperature() const { return temperature > 1e-3F ? temperature : 1; }
};

// Gets the logits of `batch[entry]`'s `row`th logit row, each entry's in order. It may change them;
// they are gone when it returns. It must not call the engine.
using LogitsHandler = std::function<void(std::size_t entry, int row, const Logits& logits)>;

// What became of an entry once its logits were sampled.
struct Sequel {
  int kept = 0;     // Its leading tokens that stand.
  Token next = 0;   // The one that follows them, as far as is known.
  int guesses = 0;  // Wanted, of the tokens after that.
};

// Chooses `batch[entry]`'s next guess from the MTP layer's logits.
using GuessHandler = std::function<Token(std::size_t entry, const Logits& logits)>;

// Runs one range of a model's layers and keeps its KV. Not thread-safe: one thread owns it.
class Engine {
 public:
  virtual ~Engine() = default;

  // Returns each entry's activations (`tokens` rows), valid until the next run(). The engine that holds the
  // model's last layer calls `on_logits` instead, and the spans are empty.
  // A sequence may appear more than once, if each entry starts where the one before it ends.
  // Throws InputError, having changed nothing, for a bad entry or a lack of room; and Error if the device
  // fails, after which the batch's sequences must be released.
  virtual std::vector<std::span<const float>> run(std::span<const Entry> batch,
                                                  const LogitsHandler& on_logits) = 0;

  // As run(), but a GPU may still be at work when it returns, so that the caller can get the next batch
  // ready. What run() would return goes to `then`. That and `on_logits` are called in order, during this call
  // or a later one of the engine, at the latest in finish(). The batch must be good until then, and its
  // sequences must not be released. Throws as run(), and an Error also loses the batches that were started
  // before.
  using Outputs = std::vector<std::span<const float>>;
  virtual void start(std::span<const Entry> batch, const LogitsHandler& on_logits,
                     const std::function<void(const Outputs&)>& then) {
    then(run(batch, on_logits));
  }
  virtual void finish() {}
  // Whether a batch may be started before the last one is finished.
  [[nodiscard]] virtual bool works_ahead() const { return false; }

  // Call it after every run(), with the same batch and a sequel for each entry. Without an MTP layer it does
  // nothing. It may make fewer guesses than were wanted.
  virtual void guess(std::span<const Entry> /*batch*/, std::span<const Sequel> /*sequels*/,
                     const GuessHandler& /*choose*/) {}

  // Whether enough blocks, and places for new sequences, are free. A fork is counted in full.
  [[nodiscard]] virtual bool has_room(std::span<const Entry> batch) const = 0;
  [[nodiscard]] virtual int free_blocks() const = 0;
  virtual void release(SequenceId sequence) = 0;  // An unknown one is ignored.

  // The floats for each token at the cut before `layer`; 0 if there is no such cut within or just after its
  // layers.
  [[nodiscard]] virtual int row_values(int layer) const = 0;
  [[nodiscard]] virtual LayerRange layers() const = 0;
  [[nodiscard]] virtual std::string kernels() const = 0;  // For people, as in Device::kernels.
};

struct Options {
  LayerRange layers;
  std::string device = "cpu";  // A Device::name.
  int threads = 1;
  int kv_blocks = 0;  // Memory that no sequence has touched is not resident (on a GPU it is all reserved).
  KvType kv_type = KvType::kAuto;
  int context = 0;  // The longest sequence; by default, the model's.
  int sequences = kMaxStageSequences;
  int host_expert_layers = 0;  // On a GPU, so many of the last layers keep their experts in main memory.
  // If set, `model` is that member's share, all members must get the same calls, and only the leader gets
  // logits. It must outlive the engine.
  llama::Group* group = nullptr;
  // Use the model's MTP layer, if it has one, this is its last stage and there is no group.
  bool mtp = false;
  // As in llama::Settings. All stages of a route must agree on the first.
  int rope_context = 0;
  std::uint64_t working_bytes = 0;
  std::uint64_t expert_cache_bytes = 0;
};

// Copies the range's weights into memory, with the embedding if it starts at layer 0 and the head if it ends
// the model; `model` is not used afterwards. Throws InputError for a bad option or a missing tensor,
// and Error if memory is short.
std::unique_ptr<Engine> load(const model::ModelFile& model, const Options& options);

}  // namespace millrace::engine
