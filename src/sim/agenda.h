#pragma once

#include <algorithm>
#include <cstdint>
#include <queue>
#include <vector>

namespace millrace::sim {

// A queue of events in order of time. Simultaneous events come in the order they were added.
template <typename Event>
class Agenda {
 public:
  [[nodiscard]] double now() const { return now_; }
  [[nodiscard]] bool has_event_by(double time_s) const {
    return !heap_.empty() && heap_.top().time_s <= time_s;
  }

  void add(double time_s, Event event) { heap_.push({time_s, ++added_, event}); }

  Event next() {
    const ScheduledEvent entry = heap_.top();
    heap_.pop();
    now_ = entry.time_s;
    return entry.event;
  }

 private:
  struct ScheduledEvent {
    double time_s;
    std::uint64_t order;
    Event event;

    bool operator<(const ScheduledEvent& other) const {
      return time_s != other.time_s ? time_s > other.time_s : order > other.order;
    }
  };

  std::priority_queue<ScheduledEvent> heap_;
  std::uint64_t added_ = 0;
  double now_ = 0;
};

// A link that sends one message at a time, and is free again while the message travels.
struct Wire {
  double latency_s = 0;
  double token_s = 0;
  double free_at_s = 0;

  // Returns the time of arrival.
  double send(double now_s, int tokens) {
    free_at_s = std::max(now_s, free_at_s) + tokens * token_s;
    return free_at_s + latency_s;
  }
};

}  // namespace millrace::sim
