#include <algorithm>
#include <format>
#include <map>

#include "cluster/files.h"

namespace millrace::cluster {
namespace {

std::string quote(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    const bool special = code < 0x20 || code == 0x7f || c == '"' || c == '\\';
    result += special ? std::format("\\u{:04x}", code) : std::string(1, c);
  }
  return result + '"';
}

std::string link_keys(const Link& link) {
  return std::format("bandwidth = \"{}\"\nlatency = \"{}s\"\n",
                     link.exists() ? std::format("{}B/s", link.bytes_per_s) : "none", link.latency_s);
}

// Written as [network], so that it also joins any machine that a person adds to the file.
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

std::string profile_table(const Profile& profile) {
  std::string text = std::format("[machines.profile]\nversion = {}\nmodel = {}\ndevice = {}\n",
                                 kProfileVersion, quote(profile.model), quote(profile.device));
  const auto add_curve = [&](const char* key, const Curve& curve) {
    text += std::format("{} = [", key);
    for (const Curve::Point& point : curve.points())
      text += std::format("[{}, {}], ", point.tokens, point.seconds);
    text += "]\n";
  };
  add_curve("decode", profile.decode);
  add_curve("prompt", profile.prompt);
  add_curve("embedding", profile.embedding);
  add_curve("head", profile.head);
  text += std::format(
      "context_s_per_token = {}\nprompt_context_s = {}\nbatch_overhead_s = {}\ncopy_s_per_byte = {}\n",
      profile.context_s_per_token, profile.prompt_context_s, profile.batch_overhead_s,
      profile.copy_s_per_byte);
  if (profile.jitter > 0) text += std::format("jitter = {}\n", profile.jitter);
  if (profile.limits.empty()) return text;
  text += "limits = [";
  for (const StageLimits& row : profile.limits) {
    text += std::format("[{}, {}, {}], ", row.kv_blocks, row.prompt_max_requests, row.decode_max_tokens);
  }
  return text + "]\n";
}

std::string machine_table(const Machine& machine) {
  std::string text = std::format("\n[[machines]]\nname = {}\n", quote(machine.name));
  if (!machine.type.empty()) text += std::format("device = {}\n", quote(machine.type));
  if (!machine.region.empty()) text += std::format("region = {}\n", quote(machine.region));
  if (machine.memory_bytes > 0) text += std::format("memory = \"{}B\"\n", machine.memory_bytes);
  if (machine.host.memory_bytes > 0) {
    text += std::format("host_memory = \"{}B\"\nhost_bandwidth = \"{}B/s\"\n", machine.host.memory_bytes,
                        machine.host.bytes_per_s);
  }
  if (machine.max_layers) text += std::format("max_layers = {}\n", *machine.max_layers);
  if (machine.price_per_hour) text += std::format("price_per_hour = {}\n", *machine.price_per_hour);
  if (machine.nic_bytes_per_s) text += std::format("nic = \"{}B/s\"\n", *machine.nic_bytes_per_s);
  return machine.profile ? text + profile_table(*machine.profile) : text;
}

}  // namespace

std::string cluster_to_toml(const Cluster& cluster) {
  const Link usual = commonest_link(cluster);
  std::string text = std::format("version = {}\n\n[network]\n{}", kClusterVersion, link_keys(usual));
  for (const Device& device : cluster.devices) {
    text += std::format(
        "\n[[devices]]\nname = {}\nmemory = \"{}B\"\nmemory_bandwidth = \"{}B/s\"\ntflops = {}\n"
        "memory_efficiency = {}\ncompute_efficiency = {}\ninterconnect = \"{}B/s\"\n",
        quote(device.name), device.memory_bytes, device.memory_bytes_per_s, device.flops / 1e12,
        device.memory_efficiency, device.compute_efficiency, device.interconnect_bytes_per_s);
  }
  for (const Machine& machine : cluster.machines()) text += machine_table(machine);
  for (int from = kCoordinator; from < cluster.size(); ++from) {
    for (int to = kCoordinator; to < cluster.size(); ++to) {
      if (from == to || cluster.link(from, to) == usual) continue;
      text += std::format("\n[[links]]\nfrom = {}\nto = {}\n{}", quote(cluster.name(from)),
                          quote(cluster.name(to)), link_keys(cluster.link(from, to)));
    }
  }
  return text;
}

}  // namespace millrace::cluster
