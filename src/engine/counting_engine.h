#pragma once

#include <set>
#include <unordered_map>

#include "engine/engine.h"

namespace millrace::engine {

// What the real and the timed engine share: the checks on entries, and the count of blocks and sequences.
class CountingEngine : public Engine {
 public:
  struct Limits {
    LayerRange layers;
    // Activation floats per token at the cut before each held layer, and after the last.
    std::vector<int> row_values;
    int vocabulary = 0;
    int context = 0;
    int batch_tokens = 0;
    int kv_blocks = 0;
    int sequences = 0;
    bool needs_snapshots = false;
  };

  [[nodiscard]] bool has_room(std::span<const BatchEntry> batch) const override;
  [[nodiscard]] int free_blocks() const override { return limits_.kv_blocks - used_blocks_; }
  void shrink(int kv_blocks, int sequences) override;
  void release(SequenceId sequence) override;
  [[nodiscard]] int row_values(int layer) const override;
  [[nodiscard]] LayerRange layers() const override { return limits_.layers; }

 protected:
  struct Sequence {
    int slot = 0;  // The sequence's index in the caches, below Limits::sequences.
    int length = 0;
    int layer = 0;
    Snapshots snapshots{};
  };

  explicit CountingEngine(Limits limits);

  // Throws InputError unless run() takes the batch.
  void check(std::span<const BatchEntry> batch) const;
  // Records that the entry's sequence now ends with the entry's tokens, and updates the count of blocks.
  const Sequence& count(const BatchEntry& entry);
  [[nodiscard]] const Sequence* find(SequenceId id) const;  // Null if unknown.

 private:
  void check_contents(const BatchEntry& entry) const;
  void check_start(const BatchEntry& entry) const;

  Limits limits_;
  std::unordered_map<SequenceId, Sequence> sequences_;
  std::set<int> free_slots_;
  int used_blocks_ = 0;
};

}  // namespace millrace::engine
