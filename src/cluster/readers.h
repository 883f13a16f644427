#pragma once

#include "cluster/cluster.h"

// The two formats behind read_cluster().
namespace millrace::cluster {

Cluster read_toml_cluster(const fs::path& path);
Cluster read_helix_cluster(const fs::path& path);

}  // namespace millrace::cluster
