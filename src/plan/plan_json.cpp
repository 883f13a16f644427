#include <nlohmann/json.hpp>

#include "plan/plan.h"

namespace millrace::plan {
namespace {

Json node_json(const cluster::Machine& machine, const Node& node) {
  Json json = {{"name", machine.name}, {"type", machine.type}, {"layers", nullptr}};
  if (!machine.region.empty()) json["region"] = machine.region;
  if (node.layers.empty()) {
    json["left_out"] = node.left_out;
    return json;
  }
  json["layers"] = {node.layers.begin, node.layers.end};
  json["pipeline"] = node.pipeline;
  if (machine.is_estimated) json["estimated"] = true;
  if (node.group > 0) {
    json["group"] = node.group;
    json["share"] = node.share;
  }
  json["weight_bytes"] = node.weight_bytes;
  json["kv_tokens"] = node.kv_blocks * kKvBlockTokens;
  if (node.sequences < kMaxStageSequences) json["sequences"] = node.sequences;
  if (node.host_expert_layers > 0) json["host_expert_layers"] = node.host_expert_layers;
  if (node.expert_cache_bytes > 0) json["expert_cache_bytes"] = node.expert_cache_bytes;
  return json;
}

void add_flow(Json& json, const auto& part) {
  json["capacity_tokens_per_s"] = part.capacity_tokens_per_s;
  json["flow_tokens_per_s"] = part.flow_tokens_per_s;
  json["route_share"] = part.route_share;
  json["in_min_cut"] = part.in_min_cut;
}

}  // namespace

Json plan_to_json(const Problem& problem, const Plan& plan) {
  Json json = {{"version", kPlanVersion},
               {"model", problem.model.name},
               {"model_layers", problem.model.layers},
               {"flow_tokens_per_s", plan.flow_tokens_per_s},
               {"flow_bound_tokens_per_s", plan.flow_bound_tokens_per_s},
               {"gap_to_bound", 1 - plan.flow_tokens_per_s / plan.flow_bound_tokens_per_s},
               {"optimal", plan.optimal},
               {"bottleneck", plan.bottleneck},
               {"min_cut", plan.min_cut}};
  if (!plan.choice.empty()) json["choice"] = plan.choice;
  if (const auto& predicted = plan.predicted) {
    Json& entry = json["predicted"];
    entry["decode_tokens_per_s"] = predicted->decode_tokens_per_s;
    entry["simulated"] = predicted->simulated;
    entry["concurrent_requests"] = predicted->concurrent_requests;
    entry["token_gap_s"] = predicted->token_gap_s;
    entry["single_stream_tokens_per_s"] = predicted->single_stream_tokens_per_s;
    if (predicted->first_token_s) entry["single_stream_ttft_s"] = *predicted->first_token_s;
    if (const auto& load = predicted->under_load) {
      entry["at_concurrency"] = {{"users", load->users},
                                 {"decode_tokens_per_s", load->decode_tokens_per_s},
                                 {"stream_tokens_per_s", load->stream_tokens_per_s},
                                 {"ttft_s", load->first_token_s}};
    }
    if (predicted->price_per_million_tokens)
      entry["price_per_million_tokens"] = *predicted->price_per_million_tokens;
  }
  Json nodes = Json::array();
  for (int i = 0; i < problem.cluster.size(); ++i) {
    nodes.push_back(node_json(problem.cluster.machine(i), plan.nodes[i]));
    if (!plan.nodes[i].layers.empty()) add_flow(nodes.back(), plan.nodes[i]);
  }
  Json edges = Json::array();
  const auto end = [&](int index) {
    return index == cluster::kCoordinator ? Json() : Json(problem.cluster.name(index));
  };
  for (const Edge& edge : plan.edges) {
    if (edge.flow_tokens_per_s == 0 && edge.route_share == 0) continue;
    edges.push_back({{"from", end(edge.from)}, {"to", end(edge.to)}});
    add_flow(edges.back(), edge);
  }
  json["nodes"] = std::move(nodes);
  json["edges"] = std::move(edges);
  return json;
}

}  // namespace millrace::plan
