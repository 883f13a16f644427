#pragma once

#include "coordinator/cluster.h"

// The rules for who may join a cluster, and under which name.
namespace millrace::coordinator {

// Returns the worker that this Join supersedes: the same process on an earlier connection, or an absent
// worker of the same name. Returns 0 if there is none.
WorkerId find_predecessor(const Cluster& cluster, const wire::JoinT& join);
// Why the worker cannot join, if it cannot.
std::optional<wire::RefusedT> find_objection(const Cluster& cluster, const wire::JoinT& join);
// Returns the name that the worker asked for, with a suffix if that name is taken.
std::string choose_name(const Cluster& cluster, const wire::JoinT& join);
// Returns how long a joining worker of this name is on probation. That is 0 unless it has often dropped out
// lately.
double probation_s(const Cluster& cluster, const std::string& name);

}  // namespace millrace::coordinator
