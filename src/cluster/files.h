#pragma once

#include <string>

#include "base/files.h"
#include "cluster/cluster.h"
#include "cluster/footprint.h"

// Cluster files, as docs/formats.md describes them. Readers throw InputError naming the place and the cause.
namespace millrace::cluster {

inline constexpr int kClusterVersion = 1;

// Reads Millrace's TOML, or Helix's format if the name ends in .ini.
Cluster read_cluster(const fs::path& path);

// One TOML file, with every machine's profile inline, that read_cluster() reads back.
std::string cluster_to_toml(const Cluster& cluster);

// Gives a profile to each machine: from `profiles`/<type>/ if that is there, else the one it has, else its
// device's roofline. A machine left without one is an error if `required`.
void attach_profiles(Cluster& cluster, const Footprint& model, const fs::path& profiles,
                     bool required = true);

}  // namespace millrace::cluster
