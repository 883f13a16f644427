#pragma once

#include <optional>

#include "harvest/manager/records.h"

namespace millrace::harvest {

// What becomes of a task once a run has ended: it stops, or goes back to the queue. `outcome` is empty if the
// keeper was lost, and `saved_steps` if the task has nothing to resume from.
TaskStatus fate_of(const Task& task, const std::optional<Outcome>& outcome,
                   std::optional<std::uint64_t> saved_steps);

}  // namespace millrace::harvest
