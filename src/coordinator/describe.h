#pragma once

#include "coordinator/deployment.h"

namespace millrace::coordinator {

// The "nodes", "links" and "events" of /cluster.
Json describe_member(const Member& member);
Json describe_nodes(const Roster& roster, const Deployment& deployment, const Requests& requests);
Json describe_links(const Roster& roster, const Deployment& deployment);
Json describe_events(const Roster& roster);

}  // namespace millrace::coordinator
