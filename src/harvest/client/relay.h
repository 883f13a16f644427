#pragma once

#include <semaphore.h>

#include <thread>

#include "harvest/client/board.h"

namespace millrace::harvest {

// Wakes a board's tasks once the stage has gone to sleep. Waking a thread on another core takes an interrupt,
// which in a virtual machine costs the caller some 20 µs, against 2 µs on its own core. So the stage wakes
// this thread, which follows it from core to core and cannot preempt it, and this thread pays for the rest.
class Relay {
 public:
  explicit Relay(Board& board);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  void announce_bubble();

 private:
  void serve();

  Board& board_;
  sem_t rung_{};
  std::atomic<int> stage_core_ = -1;
  std::atomic<int> core_ = -1;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

// Blocks signals on the calling thread. The library's own threads call this, so that the program's signals go
// to the program's threads.
void block_signals();

}  // namespace millrace::harvest
