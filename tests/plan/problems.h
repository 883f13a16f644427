#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace millrace::plan {

// A processor that takes `slowness` milliseconds a layer for one token; its head costs `head_layers` layers.
inline cluster::Machine processor(const std::string& name, double slowness, std::uint64_t memory_bytes,
                                  double head_layers = 0) {
  const auto curve = [&](double layers) {
    return cluster::Curve({{1, layers * slowness * 1e-3}, {64, layers * slowness * 16e-3}});
  };
  return {.name = name,
          .type = name,
          .memory_bytes = memory_bytes,
          .profile = std::make_shared<cluster::Profile>(
              cluster::Profile{.decode = curve(1), .prompt = curve(1), .head = curve(head_layers)})};
}

inline const cluster::LayerFootprint kSmallLayer{{.weight_bytes = 1'000'000, .kv_bytes = 1000}, 998};

inline cluster::Footprint with_ends(const std::vector<cluster::LayerFootprint>& layers) {
  return cluster::Footprint(
      layers, {{"embedding", {0}, 2'000'000}, {"head", {static_cast<int>(layers.size()) - 1}, 2'000'000}});
}

// Layers of 1 MB, ends of 2 MB, and 0.128 MB a layer for KV of one full context.
inline Problem small_problem(std::vector<cluster::Machine> machines, int layers) {
  return {.cluster = cluster::Cluster(std::move(machines), {1e9, 1e-4}),
          .model = with_ends(std::vector(layers, kSmallLayer)),
          .context_tokens = 128,
          .max_batch = 64,
          .workload = {.prompt_tokens = 0, .output_tokens = 100}};
}

}  // namespace millrace::plan
