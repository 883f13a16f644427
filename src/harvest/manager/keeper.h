#pragma once

#include <optional>

#include "harvest/manager/launch.h"

// Each run of a task has a keeper: a small process between the manager and the task. It adopts whatever the
// task forks, freezes it when it outstays a bubble, and outlives it to say how it ended. If the manager dies,
// the keeper evicts the task, so none is left frozen or orphaned.
namespace millrace::harvest {

// Claims the slot and forks the keeper. The caller must reap it, and then free the slot. Throws Error.
pid_t start_keeper(const SharedBoard& board, const Launch& launch);

// Whether a keeper, perhaps an earlier manager's, is still at work on the task with this folder.
bool keeper_is_alive(const fs::path& folder);

// How the latest run ended. Empty if its keeper was killed before it could say.
std::optional<Outcome> read_outcome(const fs::path& folder);

}  // namespace millrace::harvest
