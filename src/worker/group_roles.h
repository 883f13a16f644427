#pragma once

#include "worker/stage_runner.h"

// To the rest of the cluster a group is one stage, which its leader runs. The other members, its followers,
// repeat what the leader's engine is told.
namespace millrace::worker {

// Wraps the leader's engine, so that each batch is announced to the group before it runs.
std::unique_ptr<engine::Engine> lead_group(std::unique_ptr<engine::Engine> engine,
                                           std::shared_ptr<Group> group);

// Runs one of the leader's steps on a follower's engine.
Run follow_step(const Loaded& loaded, const wire::StepT& step);

}  // namespace millrace::worker
