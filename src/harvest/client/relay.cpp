#include "harvest/client/relay.h"

#include <csignal>

namespace millrace::harvest {

Relay::Relay(Board& board) : board_(board) {
  sem_init(&rung_, 0, 0);
  thread_ = std::thread([this] { serve(); });
}

Relay::~Relay() {
  stopping_ = true;
  sem_post(&rung_);
  thread_.join();
  sem_destroy(&rung_);
}

void Relay::announce_bubble() {
  if (!board_.announce(kBubbleBegan)) return;
  stage_core_ = sched_getcpu();
  // The core that the stage has left may be busy by now.
  if (stage_core_ != core_) board_.wake(kBubbleBegan);
  sem_post(&rung_);
}

void Relay::serve() {
  block_signals();
  const sched_param none{};
  sched_setscheduler(0, SCHED_BATCH, &none);
  while (!stopping_) {
    if (sem_wait(&rung_) != 0) continue;
    if (board_.bubble.load().open) board_.wake(kBubbleBegan);
    const int core = stage_core_;
    if (core == core_ || core < 0) continue;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    if (sched_setaffinity(0, sizeof only, &only) == 0) core_ = core;
  }
}

void block_signals() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

}  // namespace millrace::harvest
