#pragma once

#include <deque>
#include <optional>

#include "engine/engine.h"

namespace millrace::worker {

// What a stage has for the store.
struct Saves {
  std::vector<engine::CopiedSegment> segments;
  std::vector<engine::SequenceId> finished;  // The sequences whose Save is done, once `segments` are stored.
};

// The segments that a stage has yet to copy out of its engine. They wait until the stage has sent its
// activations on, and the disk has room in its queue. One thread owns it.
class SaveQueue {
 public:
  explicit SaveQueue(engine::Engine& engine) : engine_(engine) {}

  void add(engine::SequenceId sequence, const Segment& segment) { queue_.push_back({sequence, segment}); }
  // Counts the sequence as finished once all that is queued now has been copied.
  void add_receipt(engine::SequenceId sequence) { queue_.push_back({sequence}); }
  // Notes that the engine is making this many copies by itself, as a batch runs.
  void expect(std::size_t copies) { begun_ += copies; }
  [[nodiscard]] bool is_empty() const { return queue_.empty() && receipts_.empty() && taken_ == begun_; }

  // Starts to copy the oldest segments, as many as have `tokens` tokens. Throws Error if the device fails.
  void copy(int tokens);
  // Starts to copy all that the sequence has in the queue, before it is released.
  void copy_all_of(engine::SequenceId sequence);
  // Drops every segment, because the engine has failed and its KV cannot be trusted.
  void drop_segments();
  Saves take();

 private:
  struct Item {
    engine::SequenceId sequence = 0;
    std::optional<Segment> segment;  // Empty for a receipt.
  };

  void begin(const Item& item);

  engine::Engine& engine_;
  std::deque<Item> queue_;
  std::size_t begun_ = 0;  // How many copies the engine has begun, and how many it has handed over.
  std::size_t taken_ = 0;
  std::deque<std::pair<engine::SequenceId, std::size_t>> receipts_;  // Each with the `begun_` of its time.
};

}  // namespace millrace::worker
