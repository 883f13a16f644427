#pragma once

#include "coordinator/cluster.h"
#include "coordinator/listing.h"
#include "coordinator/options.h"

namespace millrace::coordinator {

// Layers by worker name in lower case, from --plan.
using ForcedLayout = std::map<std::string, plan::Placement>;

// All that never changes about a model that is served. Any thread may read it.
struct ModelSpec {
  // Throws InputError for a bad Options::forced_plan.
  ModelSpec(std::shared_ptr<const Listing> listed, Options chosen);

  [[nodiscard]] bool embeds() const { return listing->embedder.has_value(); }
  [[nodiscard]] int layers() const { return embeds() ? listing->embedder->layers : listing->shape.layers; }

  std::shared_ptr<const Listing> listing;
  Options options;
  std::string fingerprint;  // As in wire::Model.
  ForcedLayout forced;
  std::vector<int> contexts;  // Those that the model may be served with, the longest first.
  // By context, since some models take memory for each sequence by its length. Empty for an embedding model.
  std::map<int, cluster::Footprint> footprints;
};

}  // namespace millrace::coordinator
