#pragma once

#include <sched.h>
#include <sys/prctl.h>

#include "wire/loop.h"

// For a thread that stands in for hardware, and so must wake on time even on a core that is computing.
// Without the right to a real-time priority, it is still some milliseconds late now and then.
inline void be_punctual() {
  prctl(PR_SET_TIMERSLACK, 1);
  const sched_param lowest{.sched_priority = 1};
  if (sched_setscheduler(0, SCHED_FIFO, &lowest) != 0) millrace::wire::wake_promptly();
}
