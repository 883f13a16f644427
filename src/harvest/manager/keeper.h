#pragma once

#include "harvest/manager/launch.h"

// Each run of a task has a keeper: a small process between the manager and the task. It adopts whatever the
// task forks, freezes it when it outstays a bubble, and outlives it to say how it ended. When the task loses
// its stage or its manager, the keeper parks it and waits for a manager to offer another slot.
namespace millrace::harvest {

// Runs the keeper, and returns once the task has ended. Offers and orders come through `listener`.
Outcome keep(const Launch& launch, const Descriptor& listener);

}  // namespace millrace::harvest
