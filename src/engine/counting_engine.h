#pragma once

#include <set>
#include <unordered_map>
#include <utility>

#include "base/shared_blocks.h"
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

  void copy_out(SequenceId sequence, const Segment& segment) final;
  void reserve(SequenceId sequence, int layer, std::span<const Token> tokens) final;
  void copy_in(SequenceId sequence, const Segment& segment, const SegmentBytes& bytes) final;
  std::vector<CopiedSegment> take_copies() final { return std::exchange(copies_, {}); }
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
    SharedBlocks shared;
  };

  explicit CountingEngine(Limits limits);

  // Throws InputError unless run() takes the batch.
  void check(std::span<const BatchEntry> batch) const;
  // Records that the entry's sequence now ends with the entry's tokens, and updates the count of blocks.
  const Sequence& count(const BatchEntry& entry);
  [[nodiscard]] const Sequence* find(SequenceId id) const;  // Null if unknown.

  // What copy_out(), reserve() and copy_in() do to the KV once they have checked their arguments. An engine
  // without KV does nothing. read() must add its result to `copies_`.
  virtual void go_back(const Sequence& /*sequence*/, int /*tokens*/) {}
  virtual void read(const Sequence& /*sequence*/, const Segment& /*segment*/) {}
  virtual void take_cells(const Sequence& /*sequence*/, std::span<const Token> /*tokens*/) {}
  virtual void write(const Sequence& /*sequence*/, const Segment& /*segment*/,
                     const SegmentBytes& /*bytes*/) {}

  std::vector<CopiedSegment> copies_;

 private:
  const Sequence& holder_of(SequenceId id, const Segment& segment) const;
  void count_blocks(const Sequence& sequence, int sign);
  void check_tokens(const BatchEntry& entry) const;
  void check_contents(const BatchEntry& entry) const;
  void check_start(const BatchEntry& entry) const;

  Limits limits_;
  std::unordered_map<SequenceId, Sequence> sequences_;
  std::set<int> free_slots_;
  int used_blocks_ = 0;
};

}  // namespace millrace::engine
