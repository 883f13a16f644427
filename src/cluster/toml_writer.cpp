#include <algorithm>
#include <format>
#include <map>
#include <sstream>

#include "cluster/files.h"
#include "cluster/toml.h"

namespace millrace::cluster {
namespace {

std::string size_text(std::uint64_t bytes) { return std::format("{}B", bytes); }
std::string rate_text(double bytes_per_s) { return std::format("{}B/s", bytes_per_s); }

toml::table link_table(const Link& link) {
  return toml::table{{"bandwidth", link.exists() ? rate_text(link.bytes_per_s) : "none"},
                     {"latency", std::format("{}s", link.latency_s)}};
}

// The commonest link is written as [network], so that it also joins any machine that a person adds to the
// file.
Link commonest_link(const Cluster& cluster) {
  std::map<std::pair<double, double>, int> counts;
  for (int from = kCoordinator; from < cluster.size(); ++from) {
    for (int to = kCoordinator; to < cluster.size(); ++to) {
      const Link& link = cluster.link(from, to);
      if (link.exists()) ++counts[{link.bytes_per_s, link.latency_s}];
    }
  }
  if (counts.empty()) return {};
  const auto best = std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
  return {best->first.first, best->first.second};
}

toml::array curve_points(const Curve& curve) {
  toml::array points;
  for (const Curve::Point& point : curve.points()) points.push_back(toml::array{point.tokens, point.seconds});
  return points;
}

toml::table profile_table(const Profile& profile) {
  toml::table table{{"version", kProfileVersion},
                    {"model", profile.model},
                    {"device", profile.device},
                    {"decode", curve_points(profile.decode)},
                    {"prompt", curve_points(profile.prompt)},
                    {"embedding", curve_points(profile.embedding)},
                    {"head", curve_points(profile.head)},
                    {"context_s_per_token", profile.context_s_per_token},
                    {"prompt_context_s", profile.prompt_context_s},
                    {"batch_overhead_s", profile.batch_overhead_s},
                    {"copy_s_per_byte", profile.copy_s_per_byte}};
  if (profile.jitter > 0) table.insert("jitter", profile.jitter);
  toml::array limits;
  for (const StageLimits& row : profile.limits)
    limits.push_back(toml::array{row.kv_blocks, row.prompt_max_requests, row.decode_max_tokens});
  if (!limits.empty()) table.insert("limits", std::move(limits));
  return table;
}

toml::table machine_table(const Machine& machine) {
  toml::table table{{"name", machine.name}};
  if (!machine.type.empty()) table.insert("device", machine.type);
  if (!machine.region.empty()) table.insert("region", machine.region);
  if (machine.memory_bytes > 0) table.insert("memory", size_text(machine.memory_bytes));
  if (machine.host.memory_bytes > 0) {
    table.insert("host_memory", size_text(machine.host.memory_bytes));
    table.insert("host_bandwidth", rate_text(machine.host.bytes_per_s));
  }
  if (machine.max_layers) table.insert("max_layers", *machine.max_layers);
  if (machine.price_per_hour) table.insert("price_per_hour", *machine.price_per_hour);
  if (machine.nic_bytes_per_s) table.insert("nic", rate_text(*machine.nic_bytes_per_s));
  if (machine.profile) table.insert("profile", profile_table(*machine.profile));
  return table;
}

toml::table device_table(const Device& device) {
  return toml::table{{"name", device.name},
                     {"memory", size_text(device.memory_bytes)},
                     {"memory_bandwidth", rate_text(device.memory_bytes_per_s)},
                     {"tflops", device.flops / 1e12},
                     {"memory_efficiency", device.memory_efficiency},
                     {"compute_efficiency", device.compute_efficiency},
                     {"interconnect", rate_text(device.interconnect_bytes_per_s)}};
}

}  // namespace

std::string cluster_to_toml(const Cluster& cluster) {
  const Link usual = commonest_link(cluster);
  toml::table root{{"version", kClusterVersion}, {"network", link_table(usual)}};
  const auto append = [&](const char* key, toml::table entry) {
    root.emplace<toml::array>(key).first->second.as_array()->push_back(std::move(entry));
  };
  for (const Device& device : cluster.devices) append("devices", device_table(device));
  for (const Machine& machine : cluster.machines()) append("machines", machine_table(machine));
  for (int from = kCoordinator; from < cluster.size(); ++from) {
    for (int to = kCoordinator; to < cluster.size(); ++to) {
      if (from == to || cluster.link(from, to) == usual) continue;
      toml::table link = link_table(cluster.link(from, to));
      link.insert("from", cluster.name(from));
      link.insert("to", cluster.name(to));
      append("links", std::move(link));
    }
  }
  std::ostringstream text;
  text << toml::toml_formatter(root, toml::format_flags::indent_array_elements) << '\n';
  return std::move(text).str();
}

}  // namespace millrace::cluster
