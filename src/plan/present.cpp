#include "plan/present.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <format>
#include <tuple>

#include "base/text.h"
#include "base/units.h"

namespace millrace::plan {
namespace {

std::string rate_text(double rate) {
  return rate >= 99.95 ? std::format("{:.0f}", rate) : std::format("{:.3g}", rate);
}

std::string headline(const Problem& problem, const Plan& plan) {
  const auto used = std::ranges::count_if(plan.nodes, [](const Node& node) { return !node.layers.empty(); });
  return std::format("{} on {} of {} machine{}", problem.model.name, used, plan.nodes.size(),
                     plan.nodes.size() == 1 ? "" : "s");
}

std::string gap_text(const Plan& plan) {
  if (plan.optimal) return "optimal";
  return std::format("{:.1f}% below the bound of {:.2f}",
                     100 * (1 - plan.flow_tokens_per_s / plan.flow_bound_tokens_per_s),
                     plan.flow_bound_tokens_per_s);
}

std::string load_text(const Prediction& predicted) {
  return std::format("{}, with {:.0f} requests at once and {} between tokens",
                     predicted.simulated ? "simulated" : "estimated", predicted.concurrent_requests,
                     format_seconds(predicted.token_gap_s));
}

std::string first_token_text(const Prediction& predicted) {
  return predicted.first_token_s ? ", after a first token in " + format_seconds(*predicted.first_token_s)
                                 : "";
}

std::string users_text(const UnderLoad& load) {
  return std::format("{} user{}", load.users, load.users == 1 ? "" : "s");
}

std::string each_text(const UnderLoad& load) {
  return std::format("each gets {} tokens/s, after a first token in {}", rate_text(load.stream_tokens_per_s),
                     format_seconds(load.first_token_s));
}

// Empty if the costs of every machine in use were measured.
std::string estimates_text(const Problem& problem, const Plan& plan) {
  std::vector<std::string> types;
  for (int i = 0; i < problem.cluster.size(); ++i) {
    const cluster::Machine& machine = problem.cluster.machine(i);
    if (machine.is_estimated && !plan.nodes[i].layers.empty() && std::ranges::count(types, machine.type) == 0)
      types.push_back(machine.type);
  }
  if (types.empty()) return {};
  return std::format("the speed of {} is estimated, not measured: {}. `millrace profile` measures it",
                     join(types, ", "), cluster::kCatalogueErrors);
}

std::vector<std::string> group_lines(const Problem& problem, const Plan& plan) {
  std::vector<std::string> lines;
  for (const Group& group : groups_in(plan.layout())) {
    std::vector<std::string> names;
    std::vector<std::string> shares;
    for (const int machine : group.machines) {
      names.push_back(problem.cluster.name(machine));
      shares.push_back(std::to_string(plan.nodes[machine].share));
    }
    lines.push_back(std::format("Group {} is {}, which share each layer {}",
                                plan.nodes[group.machines[0]].group, join(names, ", "), join(shares, ":")));
  }
  return lines;
}

std::vector<std::string> left_out_lines(const Problem& problem, const Plan& plan) {
  std::vector<std::string> lines;
  for (int i = 0; i < problem.cluster.size(); ++i) {
    if (plan.nodes[i].layers.empty())
      lines.push_back(std::format("{}: {}", problem.cluster.name(i), plan.nodes[i].left_out));
  }
  return lines;
}

std::string machine_table(const Problem& problem, const Plan& plan) {
  std::vector<int> used;
  std::size_t name_width = 7;
  std::size_t type_width = 4;
  for (int i = 0; i < problem.cluster.size(); ++i) {
    if (plan.nodes[i].layers.empty()) continue;
    used.push_back(i);
    name_width = std::max(name_width, problem.cluster.name(i).size());
    type_width = std::max(type_width, problem.cluster.machine(i).type.size());
  }
  std::ranges::stable_sort(
      used, {}, [&](int i) { return std::tuple(plan.nodes[i].pipeline, plan.nodes[i].layers.begin); });
  const auto line = [&](const std::vector<std::string>& cells) {
    return std::format("{:<{}}  {:<{}}  {:>8}  {:<10} {:>9} {:>10} {:>8}\n", printable(cells[0]), name_width,
                       printable(cells[1]), type_width, cells[2], cells[3], cells[4], cells[5], cells[6]);
  };
  std::string text = line({"MACHINE", "TYPE", "PIPELINE", "LAYERS", "WEIGHTS", "KV TOKENS", "REQUESTS"});
  for (const int i : used) {
    const Node& node = plan.nodes[i];
    text += line({problem.cluster.name(i), problem.cluster.machine(i).type, std::to_string(node.pipeline),
                  std::format("[{}, {}]", node.layers.begin, node.layers.end),
                  format_bytes(node.weight_bytes), std::to_string(node.kv_blocks * kKvBlockTokens),
                  std::format("{:.0f}%", 100 * node.route_share)});
  }
  for (const std::string& line : group_lines(problem, plan)) text += printable(line) + ".\n";
  for (const int i : used) {
    if (plan.nodes[i].host_expert_layers == 0) continue;
    const std::uint64_t cached = plan.nodes[i].expert_cache_bytes;
    text += std::format("{} keeps the experts of {} layers in its host's memory{}.\n",
                        printable(problem.cluster.name(i)), plan.nodes[i].host_expert_layers,
                        cached == 0 ? "" : std::format(", and a cache of {} of them", format_bytes(cached)));
  }
  return text;
}

Json tiles(const Plan& plan) {
  Json tiles = Json::array();
  const auto add = [&](const std::string& label, double value, const std::string& note) {
    tiles.push_back({{"label", label}, {"value", value}, {"note", note}});
  };
  if (const auto& predicted = plan.predicted) {
    add("One stream, tokens/s", predicted->single_stream_tokens_per_s,
        "with no other load" + first_token_text(*predicted));
    if (const auto& load = predicted->under_load)
      add(users_text(*load) + ", tokens/s", load->decode_tokens_per_s, each_text(*load));
    add("Decode tokens/s", predicted->decode_tokens_per_s, load_text(*predicted));
    if (const auto& price = predicted->price_per_million_tokens)
      add("Cost of a million tokens", *price, "decode tokens, at full load");
  }
  add("Max flow, tokens/s", plan.flow_tokens_per_s, gap_text(plan));
  return {{"kind", "tiles"}, {"tiles", tiles}};
}

Json comparison(const char* title, const Plan& plan, const std::vector<Baseline>& baselines,
                double (*measure)(const Plan&)) {
  Json bars = Json::array({Json{{"label", "This plan"}, {"value", measure(plan)}}});
  for (const Baseline& baseline : baselines) {
    Json bar = {{"label", baseline.name}, {"muted", true}, {"note", "does not fit"}};
    if (const Plan* other = std::get_if<Plan>(&baseline.outcome)) {
      const bool mixed = plan.predicted && other->predicted && plan.predicted->simulated &&
                         !other->predicted->simulated && measure(*other) != other->flow_tokens_per_s;
      bar["value"] = measure(*other);
      bar["note"] = rate_text(measure(*other)) + (mixed ? " (estimated)" : "");
    }
    bars.push_back(std::move(bar));
  }
  bars[0]["note"] = rate_text(measure(plan));
  return {{"kind", "bars"}, {"title", title}, {"unit", "tokens/s"}, {"bars", bars}};
}

}  // namespace

std::vector<Baseline> make_baselines(const Problem& problem, std::uint64_t seed) {
  constexpr std::pair<const char*, Method> kMethods[] = {{"Petals", Method::kPetals},
                                                         {"Swarm", Method::kSwarm},
                                                         {"Homogeneous", Method::kHomogeneous},
                                                         {"Separate pipelines", Method::kSeparate},
                                                         {"Separate, plus the rest", Method::kSeparatePlus}};
  std::vector<Baseline> baselines;
  for (const auto& [name, method] : kMethods)
    baselines.push_back({name, make_plan(problem, {.method = method, .seed = seed})});
  return baselines;
}

std::string plan_to_text(const Problem& problem, const Plan& plan) {
  std::string text =
      std::format("{}\n\n{}\n", printable(headline(problem, plan)), machine_table(problem, plan));
  const auto add = [&](std::string_view label, const std::string& line) {
    text += std::format("{:<12}{}\n", label, printable(line));
  };
  if (const auto& predicted = plan.predicted) {
    add("One stream",
        rate_text(predicted->single_stream_tokens_per_s) + " tokens/s" + first_token_text(*predicted));
    if (const auto& load = predicted->under_load)
      add(users_text(*load),
          std::format("{} tokens/s in all; {}", rate_text(load->decode_tokens_per_s), each_text(*load)));
    add("Throughput", std::format("{} decode tokens/s at most ({})",
                                  rate_text(predicted->decode_tokens_per_s), load_text(*predicted)));
    add("Context", std::format("{} tokens for each request", problem.context_tokens));
    if (const auto& price = predicted->price_per_million_tokens)
      add("Cost", std::format("{:.2f} for a million decode tokens", *price));
  }
  if (const std::string line = estimates_text(problem, plan); !line.empty()) add("Estimates", line);
  if (!plan.choice.empty()) add("Choice", plan.choice);
  add("Bottleneck", plan.bottleneck);
  add("Max flow",
      std::format("{:.2f} prompt and decode tokens/s, {}", plan.flow_tokens_per_s, gap_text(plan)));
  if (plan.min_cut != plan.bottleneck) add("Min cut", plan.min_cut);
  for (const std::string& line : left_out_lines(problem, plan)) add("Left out", line);
  return text;
}

Json plan_to_document(const Problem& problem, const Plan& plan, const std::vector<Baseline>& baselines) {
  const Json json = plan_to_json(problem, plan);
  Json edges = Json::array();
  for (const Json& edge : json["edges"]) {
    if (edge["flow_tokens_per_s"] > 0) edges.push_back(edge);
  }
  Json sections = Json::array({tiles(plan)});
  sections.push_back({{"kind", "text"}, {"title", "Bottleneck"}, {"lines", Json::array({plan.bottleneck})}});
  if (const std::string line = estimates_text(problem, plan); !line.empty())
    sections.push_back({{"kind", "text"}, {"title", "Estimates"}, {"lines", Json::array({line})}});
  sections.push_back({{"kind", "layers"},
                      {"title", "Layers by machine"},
                      {"layers", problem.model.layers},
                      {"nodes", json["nodes"]}});
  if (const auto lines = group_lines(problem, plan); !lines.empty())
    sections.push_back({{"kind", "text"}, {"title", "Groups"}, {"lines", lines}});
  if (const auto lines = left_out_lines(problem, plan); !lines.empty()) {
    sections.push_back({{"kind", "text"}, {"title", "Left out"}, {"lines", lines}});
  }
  if (plan.predicted) {
    sections.push_back(
        comparison("Decode tokens/s beside other placements", plan, baselines,
                   [](const Plan& one) { return one.predicted ? one.predicted->decode_tokens_per_s : 0; }));
  }
  sections.push_back(comparison("Max flow beside other placements", plan, baselines,
                                [](const Plan& one) { return one.flow_tokens_per_s; }));
  sections.push_back({{"kind", "flow"},
                      {"title", "Max flow and min cut"},
                      {"note", "Each machine's flow and capacity, in prompt and decode tokens/s. Min cut: " +
                                   plan.min_cut + "."},
                      {"nodes", json["nodes"]},
                      {"edges", edges}});
  return {{"title", headline(problem, plan)},
          {"subtitle",
           std::format("A Millrace plan for requests of {:.0f} prompt and {:.0f} output tokens on average",
                       problem.workload.prompt_tokens, problem.workload.output_tokens)},
          {"sections", sections}};
}

}  // namespace millrace::plan
