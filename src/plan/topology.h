#pragma once

#include <span>

#include "cluster/stage_costs.h"
#include "plan/plan.h"
#include "schedule/topology.h"

namespace millrace::plan {

// Converts a plan to the scheduler's topology, which keeps no reference to the arguments. Machine i becomes
// stage `ids[i]`, or stage i if there are no `ids`. A link without a share of the routes becomes a spare
// edge. Throws InputError if a machine that is used has no profile.
schedule::Topology make_topology(const Problem& machines, const Plan& members,
                                 std::span<const schedule::StageId> ids = {});

// The costs of a machine that holds these layers, with its experts where the planner puts them.
cluster::StageCosts stage_costs(const Problem& problem, int machine, LayerRange layers,
                                int billed_slice_tokens = 0);

// The link between two machines, or a machine and the coordinator, as an edge with their indices for stages.
schedule::Edge edge_between(const Problem& problem, int from, int to, int cut);

// The sizes of what a stage with these layers saves. It has no holder.
schedule::StageStore store_of(const cluster::Footprint& model, LayerRange layers);

}  // namespace millrace::plan
