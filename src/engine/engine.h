#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"

namespace millrace::model {
class ModelFile;
struct Shape;
}  // namespace millrace::model

namespace millrace::engine {

using SequenceId = std::uint64_t;

enum class KvType { kAuto, kF32, kF16, kQ8 };  // kAuto is F32 for a model with F32 matrices, else F16.

KvType parse_kv_type(std::string_view name);  // auto, f32, f16 or q8_0; throws InputError.
std::string_view kv_type_name(KvType type);
KvType resolve_kv_type(KvType type, const model::ModelFile& model);  // Never kAuto.

// What one block (kKvBlockTokens tokens) takes in one layer. `type` must be resolved.
std::uint64_t kv_block_bytes(const model::Shape& shape, KvType type);

// The most tokens, of all entries together, that one run() takes: 256 to 2048, by the model's width. Within
// it an engine's working memory stays under 100 MB, whatever the vocabulary and the number of entries.
int max_batch_tokens(const model::Shape& shape);

// Consecutive tokens of one sequence.
struct Entry {
  SequenceId sequence = 0;  // One that the engine does not know has length 0.
  int position = 0;  // Of the first token; at most length(sequence). What lay from there on is dropped.
  int tokens = 0;
  int layer = 0;                       // Where it enters: any held layer, and the same for a sequence's life.
  std::span<const Token> token_ids;    // `tokens` of them if `layer` is 0.
  std::span<const float> activations;  // Otherwise `tokens` rows of the model's width.
  int logit_rows = 0;                  // How many trailing tokens need logits. Ignored before the last stage.
};

// Gets the logits of `batch[entry]`'s `row`th logit row, in order of entry and then row. It may change them;
// they are gone when it returns. It must not call the engine.
using LogitsHandler = std::function<void(std::size_t entry, int row, std::span<float> logits)>;

// Runs one range of a model's layers and keeps its KV. Not thread-safe: one thread owns it.
class Engine {
 public:
  virtual ~Engine() = default;

  // Returns each entry's activations (`tokens` rows), valid until the next run(). The engine that holds the
  // model's last layer calls `on_logits` instead, and the spans are empty.
  // A sequence may appear more than once, if each entry starts where the one before it ends.
  // Throws InputError, having changed nothing, if check() would or if blocks are short.
  virtual std::vector<std::span<const float>> run(std::span<const Entry> batch,
                                                  const LogitsHandler& on_logits) = 0;

  // Throws InputError if the entry, as the first of its sequence in a batch, is not one that run() takes.
  virtual void check(const Entry& entry) const = 0;

  [[nodiscard]] virtual int free_blocks() const = 0;
  // How many free blocks running the entry would take. Overwriting inside a shared block takes a copy of it.
  [[nodiscard]] virtual int blocks_needed(const Entry& entry) const = 0;
  [[nodiscard]] virtual int length(SequenceId sequence) const = 0;
  virtual void release(SequenceId sequence) = 0;  // An unknown one is ignored.

  // Makes `child`, which must be new, the first `tokens` tokens of `parent`, sharing their blocks by
  // reference count; it takes no free block. Throws InputError if `parent` is shorter.
  virtual void fork(SequenceId child, SequenceId parent, int tokens) = 0;

  [[nodiscard]] virtual LayerRange layers() const = 0;
  [[nodiscard]] virtual std::string kernels() const = 0;  // For people, as in Device::kernels.
};

struct Options {
  LayerRange layers;
  std::string device = "cpu";  // A Device::name.
  int threads = 1;
  int kv_blocks = 0;  // Memory that no sequence has touched is not resident (on a GPU it is all reserved).
  KvType kv_type = KvType::kAuto;
};

// Copies the range's weights into memory, with the embedding if it starts at layer 0 and the head if it ends
// the model; `model` is not used afterwards. Throws InputError for a bad option or a missing or misshapen
// tensor, and Error if memory is short.
std::unique_ptr<Engine> load(const model::ModelFile& model, const Options& options);

}  // namespace millrace::engine
