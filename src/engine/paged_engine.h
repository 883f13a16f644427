#pragma once

#include "engine/block_table.h"
#include "engine/engine.h"

namespace millrace::engine {

// What the real and the timed engine share: the checks on entries and the count of blocks.
class PagedEngine : public Engine {
 public:
  struct Limits {
    LayerRange layers;
    int width = 0;
    int vocabulary = 0;
    int context = 0;
    int batch_tokens = 0;
    int kv_blocks = 0;
  };

  void check(const Entry& entry) const override;
  [[nodiscard]] int free_blocks() const override { return table_.free_blocks(); }
  [[nodiscard]] int blocks_needed(const Entry& entry) const override;
  [[nodiscard]] int length(SequenceId sequence) const override;
  void release(SequenceId sequence) override { table_.release(sequence); }
  void fork(SequenceId child, SequenceId parent, int tokens) override;
  [[nodiscard]] LayerRange layers() const override { return limits_.layers; }

 protected:
  explicit PagedEngine(const Limits& limits);

  // Checks the whole batch and then takes its blocks. The copies must be made, in order, before it runs.
  std::vector<BlockTable::Copy> admit(std::span<const Entry> batch);
  [[nodiscard]] std::span<const std::int32_t> blocks_of(SequenceId sequence) const;

 private:
  void check_extent(const Entry& entry) const;
  void check_contents(const Entry& entry) const;

  Limits limits_;
  BlockTable table_;
};

}  // namespace millrace::engine
