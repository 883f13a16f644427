#pragma once

#include "base/files.h"
#include "harvest/client/board.h"
#include "harvest/manager/records.h"

namespace millrace::harvest {

// One run of a task.
struct Launch {
  Task task;
  fs::path folder;
  double device_limit_bytes = 0;
  double grace_s = 0.05;
  double save_s = 10;  // How long the task may take to save and leave, once it is told to.
  bool alone = false;  // No stage shares the device, so the task keeps normal priority.
};

// Puts the caller and its descendants on the stage's cores, and the descendants below the stage in priority.
// The caller must lead a session of its own.
void yield_to_stage(const Launch& launch, const StageInfo& stage);

// Starts the command as the leader of a new process group, on the stage's cores or GPU, writing to the log in
// its folder. It is killed if the caller dies. A command that cannot start exits with status 127.
pid_t start_command(const Launch& launch, const StageInfo& stage);

}  // namespace millrace::harvest
