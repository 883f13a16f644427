#pragma once

#include "base/json.h"
#include "coordinator/routes.h"
#include "coordinator/target.h"

// The lists in /cluster, for one model.
namespace millrace::coordinator {

// The workers that are present, in the order of their ids.
Json describe_nodes(const Cluster& cluster, ModelId model, const ModelTarget& target);
// Lists the workers that were lost within the last hour and have not come back, and also those in `missing`,
// however long ago they went.
Json describe_absent(const Cluster& cluster, const std::set<std::string>& missing);
Json describe_links(const Cluster& cluster, const Flow& flow);
Json describe_events(const Cluster& cluster, ModelId model);

}  // namespace millrace::coordinator
