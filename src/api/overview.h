#pragma once

#include "api/models.h"

// What the server says of itself.
namespace millrace::api {

// Why a model that is expected to serve does not; empty if all do.
std::optional<std::string> find_trouble(const ModelList& models);

// The body of /cluster, but for the server's own figures. Those at its top are of `shown`. If that is null
// they are the first model's, and the nodes, links and events are those of all.
Json describe_pool(const ModelList& models, const Model* shown);

Json describe_keys(const UsageByKey& usage);

std::string metrics_page(const ModelList& models, const UsageByKey& usage);

}  // namespace millrace::api
