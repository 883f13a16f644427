#pragma once

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "schedule/messages.h"

namespace millrace::schedule {

// How much of a stage's run some passes take.
struct RunSize {
  int tokens = 0;
  int decodes = 0;
  double share = 0;  // The passes' share of a whole batch.

  RunSize() = default;
  explicit RunSize(const Pass& pass) { add(pass); }

  void add(const Pass& pass) {
    tokens += pass.count;
    decodes += pass.count - pass.drafts == 1 ? 1 : 0;
    share += static_cast<double>(pass.count) / std::max(pass.count, pass.batch_tokens);
  }
};

// Decides what a stage runs next. Passes run in the order they came. A batch runs whole and alone, since the
// scheduler sized it to keep the pipeline full; but where routes part and meet again, or passes run ahead,
// the pieces that are waiting run together, up to about one batch. After a run, a stage sends one message to
// each next stage.
//
// `Item` is whatever the driver keeps for a pass.
template <typename Item>
class StageQueue {
 public:
  explicit StageQueue(BatchLimits limits) : limits_(limits) {}

  // Push all the passes of a message, the first with `starts_piece`, before the next pop().
  void push(const Pass& pass, bool starts_piece, Item item) {
    push(RunSize(pass), starts_piece, std::move(item));
  }

  // Pushes an item that stands for several passes, which then run together whatever the limits.
  void push(const RunSize& bulk, bool starts_piece, Item item) {
    if (starts_piece || pieces_.empty()) pieces_.emplace_back();
    pieces_.back().entries.push_back({bulk.tokens, bulk.decodes, std::move(item)});
    pieces_.back().share += bulk.share;
  }

  [[nodiscard]] bool empty() const { return pieces_.empty(); }

  // The next run: at least one item, unless the queue is empty.
  std::vector<Item> pop() {
    std::vector<Item> run;
    int tokens = 0;
    int decodes = 0;
    double share = 0;
    while (!pieces_.empty() && (run.empty() || share + pieces_.front().share <= kMaxShare)) {
      Piece& piece = pieces_.front();
      for (; piece.taken < piece.entries.size(); ++piece.taken) {
        QueuedItem& entry = piece.entries[piece.taken];
        tokens += entry.tokens;
        decodes += entry.decodes;
        if (!run.empty() && (tokens > limits_.tokens || decodes > limits_.decodes)) return run;
        run.push_back(std::move(entry.item));
      }
      share += piece.share;
      pieces_.pop_front();
    }
    return run;
  }

 private:
  static constexpr double kMaxShare = 1.1;

  struct QueuedItem {
    int tokens;
    int decodes;
    Item item;
  };
  // The passes that arrived in one message: a batch, or a part of one.
  struct Piece {
    std::vector<QueuedItem> entries;
    std::size_t taken = 0;
    double share = 0;  // The piece's share of a whole batch.
  };

  BatchLimits limits_;
  std::deque<Piece> pieces_;
};

}  // namespace millrace::schedule
