#include "worker/save_queue.h"

#include "base/error.h"
#include "base/log.h"

namespace millrace::worker {

void SaveQueue::begin(const Item& item) try {
  if (item.segment) {
    engine_.copy_out(item.sequence, *item.segment);
    ++begun_;
  } else {
    receipts_.emplace_back(item.sequence, begun_);
  }
} catch (const InputError& error) {
  log::debug("a segment is not saved: {}", error.what());
}

void SaveQueue::copy(int tokens) {
  while (!queue_.empty() && (tokens > 0 || !queue_.front().segment)) {
    const Item item = queue_.front();
    queue_.pop_front();
    if (item.segment) tokens -= std::max(1, item.segment->end - item.segment->begin);
    begin(item);
  }
}

void SaveQueue::copy_all_of(engine::SequenceId sequence) {
  const auto is_own = [&](const Item& item) { return item.sequence == sequence; };
  for (const Item& item : queue_) {
    if (is_own(item)) begin(item);
  }
  std::erase_if(queue_, is_own);
}

void SaveQueue::drop_segments() {
  std::erase_if(queue_, [](const Item& item) { return item.segment.has_value(); });
  engine_.take_copies();
  taken_ = begun_;
}

Saves SaveQueue::take() {
  Saves saves{engine_.take_copies()};
  taken_ = std::min(begun_, taken_ + saves.segments.size());
  for (; !receipts_.empty() && receipts_.front().second <= taken_; receipts_.pop_front())
    saves.finished.push_back(receipts_.front().first);
  return saves;
}

}  // namespace millrace::worker
