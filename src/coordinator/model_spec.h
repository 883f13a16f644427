#pragma once

#include "coordinator/cluster.h"
#include "coordinator/listing.h"
#include "coordinator/options.h"

namespace millrace::coordinator {

// Layers by worker name in lower case, from --plan.
using ForcedLayout = std::map<std::string, plan::Placement>;

// Where a draft model runs, and the limits of what it drafts.
struct Drafting {
  std::string worker;      // The name of the one worker that may hold it.
  int vocabulary = 0;      // The draft model proposes only tokens below this number.
  int context_tokens = 0;  // The longest conversation that it drafts for.
};

// All that never changes about a model that is served. Any thread may read it.
struct ModelSpec {
  // Throws InputError for a bad Options::forced_plan.
  ModelSpec(std::shared_ptr<const Listing> listed, Options chosen);
  // Makes the spec of a draft model. The vocabulary and context in `wanted` are lowered to what the model
  // supports.
  ModelSpec(std::shared_ptr<const Listing> listed, const Drafting& wanted);

  [[nodiscard]] bool embeds() const { return listing->embedder.has_value(); }
  [[nodiscard]] int layers() const { return whole ? whole->layers.end : listing->shape.layers; }
  // All that a token's KV depends on, besides the tokens before it.
  [[nodiscard]] std::string kv_identity() const;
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
  std::vector<int> contexts;  // The contexts that the model may be served with, the longest first.
  // The model's footprint for each context, since in some models a sequence's memory depends on the context.
  // It is empty for a model that is never split.
  std::map<int, cluster::Footprint> footprints;
};

}  // namespace millrace::coordinator
