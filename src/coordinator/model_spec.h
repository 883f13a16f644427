#pragma once

#include "coordinator/cluster.h"
#include "coordinator/listing.h"
#include "coordinator/options.h"

namespace millrace::coordinator {

// Layers by worker name in lower case, from --plan.
using ForcedLayout = std::map<std::string, plan::Placement>;

// What a draft model is for.
struct Drafting {
  std::string worker;      // The name of the one worker that may hold it.
  int vocabulary = 0;      // It guesses only the tokens below this,
  int context_tokens = 0;  // in conversations of at most this length.
};

// All that never changes about a model that is served. Any thread may read it.
struct ModelSpec {
  // Throws InputError for a bad Options::forced_plan.
  ModelSpec(std::shared_ptr<const Listing> listed, Options chosen);
  // A draft model, which gives up what it cannot do of `wanted`.
  ModelSpec(std::shared_ptr<const Listing> listed, const Drafting& wanted);

  [[nodiscard]] bool embeds() const { return listing->embedder.has_value(); }
  [[nodiscard]] int layers() const { return whole ? whole->layers.end : listing->shape.layers; }
  [[nodiscard]] bool suits(const Worker& worker) const {
    return drafting ? worker.join.only_drafts && worker.name == drafting->worker : !worker.join.only_drafts;
  }

  std::shared_ptr<const Listing> listing;
  Options options;
  std::optional<Drafting> drafting;
  // An embedding model or a draft model is never split. This is the stage that one worker holds of it.
  std::optional<StageSpec> whole;
  std::string fingerprint;  // As in wire::Model.
  ForcedLayout forced;
  std::vector<int> contexts;  // Those that the model may be served with, the longest first.
  // By context, since some models take memory for each sequence by its length. Empty if it is held whole.
  std::map<int, cluster::Footprint> footprints;
};

}  // namespace millrace::coordinator
