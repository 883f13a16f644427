#include "coordinator/stage_messages.h"

namespace millrace::coordinator {
namespace {

constexpr std::size_t kMostHolders = 3;

// The addresses of the workers that are worth asking for each part, the best first. Another worker is asked
// before the hub is, and before a coordinator to which the link is no faster.
std::map<model::Part, std::vector<std::string>> holders_for(const Cluster& cluster, const ModelSpec& model,
                                                            ModelId id, WorkerId asker) {
  const double least_rate = model.listing->hub ? 0 : cluster.links.between(asker, 0).bytes_per_s;
  std::multimap<double, const Stage*, std::greater<>> peers;
  for (const Stage* stage : cluster.live_stages_of(id)) {
    if (stage->state != StageState::kServing || stage->members.size() > 1 || stage->leader() == asker ||
        cluster.is_away(*stage))
      continue;
    const double rate = cluster.links.between(asker, stage->leader()).bytes_per_s;
    if (rate > least_rate) peers.emplace(rate, stage);
  }
  std::map<model::Part, std::vector<std::string>> holders;
  for (const auto& [rate, stage] : peers) {
    for (const model::Part& part : model.listing->shape.parts(stage->layers)) {
      if (holders[part].size() < kMostHolders)
        holders[part].push_back(cluster.workers.at(stage->leader()).join.peer_address);
    }
  }
  return holders;
}

}  // namespace

wire::AssignT assignment_for(const Cluster& cluster, const ModelSpec& model, const StageSpec& stage,
                             int member) {
  const Member& own = stage.members[member];
  const Listing& listing = *model.listing;
  wire::AssignT assign;
  assign.model = stage.model;
  assign.stage = stage.id;
  assign.begin = stage.layers.begin;
  assign.end = stage.layers.end;
  assign.context = stage.context_tokens;
  assign.kv_blocks = stage.kv_blocks;
  assign.sequences = stage.sequences;
  assign.host_expert_layers = stage.host_expert_layers;
  assign.expert_cache_bytes = stage.expert_cache_bytes;
  assign.weight_bytes = own.weight_bytes;
  assign.cache_bytes = own.cache_bytes;
  assign.device_bytes = own.device_bytes;
  assign.host_bytes = own.host_bytes;
  assign.mtp = model.options.scheduling.drafter == schedule::Drafter::kMtp;
  assign.path = listing.path;
  if (listing.hub) assign.hub = std::make_unique<wire::HubT>(*listing.hub);
  if (model.embeds()) {
    assign.parts.push_back(std::make_unique<wire::PartT>(listing.parts.at({})));
    return assign;
  }
  std::map<model::Part, std::vector<std::string>> holders;
  if (!model.whole) holders = holders_for(cluster, model, stage.model, own.worker);
  for (const model::Part& part : listing.shape.parts(stage.layers))
    assign.parts.emplace_back(std::make_unique<wire::PartT>(listing.parts.at(part)))->holders = holders[part];
  if (stage.members.size() == 1) return assign;
  GroupShare share{.member = member};
  for (const Member& each : stage.members) {
    share.weights.push_back(each.share);
    assign.members.push_back(cluster.workers.at(each.worker).join.peer_address);
  }
  assign.share = wire::message_for(share);
  return assign;
}

StageSpec stage_in(const wire::AssignT& kept, WorkerId worker) {
  return {.layers = {kept.begin, kept.end},
          .members = {{.worker = worker,
                       .weight_bytes = kept.weight_bytes,
                       .cache_bytes = kept.cache_bytes,
                       .device_bytes = kept.device_bytes,
                       .host_bytes = kept.host_bytes,
                       .budget_bytes = kept.device_bytes}},
          .context_tokens = kept.context,
          .kv_blocks = kept.kv_blocks,
          .sequences = kept.sequences,
          .host_expert_layers = kept.host_expert_layers,
          .expert_cache_bytes = kept.expert_cache_bytes};
}

}  // namespace millrace::coordinator
