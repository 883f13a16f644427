#pragma once

#include <deque>

#include "store/exchange.h"

namespace millrace::store {

// Fetches other workers' segments into this worker's store, at a pace that leaves the links to activations.
// Use it on the loop's thread only.
class Copier {
 public:
  Copier(Store& store, Exchange& exchange, const std::atomic<std::int64_t>& backlog_bytes)
      : store_(store), exchange_(exchange), backlog_bytes_(backlog_bytes) {}

  void add(wire::CopyT order);
  // Drops the copies that have not begun, and keeps none of those that have.
  void cancel();
  void tick();  // Call this every wire::kTickS.

 private:
  void go_on();

  Store& store_;
  Exchange& exchange_;
  const std::atomic<std::int64_t>& backlog_bytes_;
  std::deque<std::unique_ptr<wire::WantedT>> queue_;
  int under_way_ = 0;
  int cancellations_ = 0;
  bool hurries_ = false;
  double bytes_per_s_ = 0;
  double allowed_bytes_ = 0;  // What may still be fetched in this tick.
};

}  // namespace millrace::store
