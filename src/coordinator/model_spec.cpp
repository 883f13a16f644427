#include "coordinator/model_spec.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/text.h"
#include "tune/context.h"

namespace millrace::coordinator {
namespace {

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
  if (embeds()) return;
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

}  // namespace millrace::coordinator
