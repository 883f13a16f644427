#pragma once

#include "harvest/manager/dispatcher.h"

namespace millrace::harvest {

// Serves this host's stages and queue until SIGINT, SIGTERM or SIGHUP, then evicts its tasks and returns.
// Throws Error if another manager is running.
void run_manager(Store& store, const ManagerOptions& options);

// Has the manager act on what is new in the store, and write out what it knows. False if none is running.
bool sync_with_manager(const Store& store);

}  // namespace millrace::harvest
