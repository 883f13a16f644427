#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "cluster/ini.h"
#include "cluster/names.h"
#include "cluster/readers.h"

namespace millrace::cluster {
namespace {

std::string node_section(int index) { return std::format("ComputeNode-{}", index); }

// Memory and NIC speeds by machine type are in a file of their own, which may be missing.
void apply_machine_profiles(std::vector<Machine>& machines, const fs::path& folder) {
  const auto path = find_entry(folder, "machine_profiles.ini");
  if (!path) return;
  const Ini ini(*path);
  for (Machine& machine : machines) {
    const Ini::Section* section = ini.find(machine.type);
    if (section == nullptr) continue;
    const auto rate = [&](const char* key) {
      return ini.amount(ini.value(*section, key), Ini::Unit::kBytesPerSecond);
    };
    const double nic = std::min(rate("inbound_nic_speed"), rate("outbound_nic_speed"));
    const double vram = ini.amount(ini.value(*section, "vram_size"), Ini::Unit::kBytes);
    if (nic > 0) machine.nic_bytes_per_s = nic;
    if (vram > 0)
      machine.memory_bytes = static_cast<std::uint64_t>(std::min(vram, 1e18) * kUsableMemoryShare);
  }
}

Link read_link(const Ini& ini, const std::string& name, int listed_on_line) {
  const Ini::Section* section = ini.find(name);
  if (section == nullptr) {
    throw InputError("{}: connected_nodes needs a section [{}], which is missing", ini.place(listed_on_line),
                     name);
  }
  ini.allow_only(*section, {"bandwidth", "latency"});
  const Link link{ini.amount(ini.value(*section, "bandwidth"), Ini::Unit::kBytesPerSecond),
                  ini.amount(ini.value(*section, "latency"), Ini::Unit::kSeconds)};
  if (link.bytes_per_s < 0 || link.latency_s < 0) {
    throw InputError("{}: [{}] has a negative bandwidth or latency", ini.place(section->line), name);
  }
  return link;
}

}  // namespace

Cluster read_helix_cluster(const fs::path& path) {
  const Ini ini(path);
  const Ini::Section& names = ini.section("NodeNames");
  ini.allow_only(names, {"total_compute_nodes"});
  const Ini::Value& total = ini.value(names, "total_compute_nodes");
  const int count = ini.integer(total);
  if (count < 1 || count > kMaxMachines) {
    throw InputError("{}: {} machines; the limit is 1 to {}", ini.place(total.line), count, kMaxMachines);
  }
  if (const Ini::Section* extra = ini.find(node_section(count))) {
    throw InputError("{}: [{}] is past total_compute_nodes={}", ini.place(extra->line), extra->title, count);
  }
  std::vector<Machine> machines;
  for (int i = 0; i < count; ++i) {
    const Ini::Section& section = ini.section(node_section(i));
    ini.allow_only(section, {"type", "connected_nodes"});
    const Ini::Value& type = ini.value(section, "type");
    machines.push_back({.name = std::to_string(i), .type = type.text, .place = ini.place(type.line)});
  }
  apply_machine_profiles(machines, path.parent_path());
  Cluster cluster(std::move(machines));

  const auto neighbours = [&](const std::string& section) {
    return ini.list(ini.value(ini.section(section), "connected_nodes"));
  };
  const auto index_of = [&](const Ini::Value& item) {
    const int index = ini.integer(item);
    if (index >= count) throw InputError("{}: there is no node {}", ini.place(item.line), index);
    return index;
  };
  const auto from_source = [&](int i, int line) {
    cluster.set_link(kCoordinator, i, read_link(ini, std::format("Link-source-{}", i), line));
  };
  const auto to_sink = [&](int i, int line) {
    cluster.set_link(i, kCoordinator, read_link(ini, std::format("Link-{}-sink", i), line));
  };
  for (const Ini::Value& item : neighbours("SourceNode")) from_source(index_of(item), item.line);
  for (const Ini::Value& item : neighbours("SinkNode")) to_sink(index_of(item), item.line);
  for (int i = 0; i < count; ++i) {
    for (const Ini::Value& item : neighbours(node_section(i))) {
      if (lower(item.text) == "source") {
        from_source(i, item.line);
      } else if (lower(item.text) == "sink") {
        to_sink(i, item.line);
      } else if (const int j = index_of(item); j != i && !cluster.link(i, j).exists()) {
        const Link link =
            read_link(ini, std::format("Link-{}-{}", std::min(i, j), std::max(i, j)), item.line);
        cluster.set_link(i, j, link);
        cluster.set_link(j, i, link);
      }
    }
  }
  return cluster;
}

}  // namespace millrace::cluster
