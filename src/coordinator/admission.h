#pragma once

#include "coordinator/cluster.h"

// The rules for who may join a cluster, and under which name.
namespace millrace::coordinator {

// The worker that this Join supersedes: the same process in an earlier session, or an absent namesake. It is
// 0 if there is none.
WorkerId find_predecessor(const Cluster& cluster, const wire::JoinT& join);
// Why the worker cannot join, if it cannot.
std::optional<wire::RefusedT> find_objection(const Cluster& cluster, const wire::JoinT& join);
// The name that it asked for, with a suffix if that is taken.
std::string choose_name(const Cluster& cluster, const wire::JoinT& join);
// For how long a worker of that name is on probation, since it keeps dropping out.
double probation_s(const Cluster& cluster, const std::string& name);

}  // namespace millrace::coordinator
