#pragma once

#include "coordinator/model_spec.h"

// Translates between the coordinator's stages and what workers are told of them.
namespace millrace::coordinator {

// The Assign for the stage's member of that index.
wire::AssignT assignment_for(const Cluster& cluster, const ModelSpec& model, const StageSpec& stage,
                             int member);
// A stage that a worker has kept from an earlier session, without its id and its model.
StageSpec stage_in(const wire::AssignT& kept, WorkerId worker);

}  // namespace millrace::coordinator
