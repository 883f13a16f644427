#pragma once

#include "harvest/manager/store.h"

namespace millrace::harvest {

struct ProfileRun {
  Profile profile;
  std::uint64_t steps = 0;
  double host_memory_bytes = 0;
};

// Runs an iterative task alone on `device`, for `steps` steps or `limit_s`, and stores what it measured for
// later submissions of the same command. Needs no manager. Throws Error, with the task's output, if it fails.
ProfileRun profile_command(Store& store, const Command& command, const std::string& device,
                           std::uint64_t steps, double limit_s);

}  // namespace millrace::harvest
