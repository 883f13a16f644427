#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "coordinator/service.h"

namespace millrace::coordinator {

// Bounds the requests that one model has open, and their tokens. Batch work has a bound of its own, and is
// not counted.
class QueueLimit {
 public:
  explicit QueueLimit(int max_requests) : max_requests_(max_requests) {}

  // Even when the queue is full, there is room for a user who has less than an equal share of it.
  [[nodiscard]] bool has_room(const Turn& turn) const;
  void add(const Turn& turn, std::int64_t tokens) { count(turn, 1, tokens); }
  void remove(const Turn& turn, std::int64_t tokens) { count(turn, -1, -tokens); }

 private:
  struct Queued {
    std::int64_t requests = 0;
    std::int64_t tokens = 0;
  };

  void count(const Turn& turn, int requests, std::int64_t tokens);

  std::int64_t max_requests_;
  std::map<std::string, Queued> by_user_;
  Queued all_;
};

}  // namespace millrace::coordinator
