#include "coordinator/model_spec.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "tune/context.h"

namespace millrace::coordinator {
namespace {

constexpr int kDraftedSequences = 4;
// A draft model has KV for this many tokens in all. In a longer conversation, its attention would cost as
// much time as its drafts save.
constexpr int kMostDraftTokens = 32768;

ForcedLayout read_forced_layout(const fs::path& path, const model::Shape& shape) {
  // The workers are not known yet, so the file is read against a cluster of the very names that it uses.
  std::vector<cluster::Machine> machines;
  if (lower(path.extension().string()) == ".ini") {
    for (int index = 0; index < cluster::kMaxMachines; ++index)
      machines.push_back({.name = std::to_string(index)});
  } else if (const Json json = parse_json(read_text(path), path.string()); json.contains("nodes")) {
    for (const Json& node : json["nodes"]) {
      if (node.contains("name") && node["name"].is_string()) machines.push_back({.name = node["name"]});
    }
  }
  const plan::Problem problem{.cluster = cluster::Cluster(machines),
                              .model = cluster::footprint_of(shape, model::KvType::kAuto, 1)};
  const plan::Layout layout = plan::read_layout(path, problem);
  ForcedLayout forced;
  for (std::size_t index = 0; index < layout.size(); ++index) {
    if (!layout[index].layers.empty()) forced[lower(trim(machines[index].name))] = layout[index];
  }
  return forced;
}

}  // namespace

ModelSpec::ModelSpec(std::shared_ptr<const Listing> listed, Options chosen)
    : listing(std::move(listed)),
      options(std::move(chosen)),
      fingerprint(std::format("{} {} {} {}", listing->hash, options.kv_type, options.context_tokens,
                              options.scheduling.drafter == schedule::Drafter::kMtp)),
      contexts{options.context_tokens} {
  if (embeds()) {
    whole = {.layers = {0, listing->embedder->layers},
             .members = {{.weight_bytes = listing->parts.at({}).bytes,
                          .device_bytes = listing->embedder->memory_bytes}},
             .context_tokens = options.context_tokens};
    return;
  }
  const model::KvType kv_type = model::parse_kv_type(options.kv_type);
  if (kv_type == model::KvType::kQ8 && !listing->shape.traits.heads_fill_blocks)
    log::warning("KV is stored as f16: q8_0 needs a head size that is a multiple of 32");
  if (!options.forced_plan.empty()) forced = read_forced_layout(options.forced_plan, listing->shape);
  contexts = tune::contexts_down_from(options.context_tokens, options.least_context_tokens);
  for (const int tokens : contexts) {
    footprints[tokens] = cluster::footprint_of(listing->shape, kv_type, tokens);
    if (options.activation_bits != 0) footprints[tokens].activation_bits = options.activation_bits;
  }
}

ModelSpec::ModelSpec(std::shared_ptr<const Listing> listed, const Drafting& wanted)
    : listing(std::move(listed)),
      options{.context_tokens = std::min({wanted.context_tokens, listing->shape.context, kMostDraftTokens})},
      drafting(
          {wanted.worker, std::min(wanted.vocabulary, listing->shape.vocabulary), options.context_tokens}),
      fingerprint(
          std::format("{} drafts {} {}", listing->hash, drafting->vocabulary, options.context_tokens)),
      contexts{options.context_tokens} {
  const cluster::Footprint model =
      cluster::footprint_of(listing->shape, model::KvType::kAuto, options.context_tokens);
  const LayerRange all{0, model.layers};
  const int blocks = std::min(kDraftedSequences * options.context_tokens, kMostDraftTokens) / kKvBlockTokens +
                     kDraftedSequences;
  Member member{.weight_bytes = model.weight_bytes(all),
                .cache_bytes = model.cache_bytes(all, blocks, kDraftedSequences)};
  member.device_bytes = member.weight_bytes + member.cache_bytes;
  whole = {.layers = all,
           .members = {member},
           .context_tokens = options.context_tokens,
           .kv_blocks = blocks,
           .sequences = kDraftedSequences};
}

// The context counts because some models choose their RoPE factors by it, and the release because another
// llama.cpp may arrange its caches otherwise.
std::string ModelSpec::kv_identity() const {
  return std::format("{} {} {} {}", listing->hash, options.kv_type, options.context_tokens, version());
}

}  // namespace millrace::coordinator
