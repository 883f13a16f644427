#include <nlohmann/json.hpp>

#include <cmath>
#include <map>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "cluster/files.h"
#include "cluster/names.h"
#include "cluster/readers.h"
#include "cluster/toml.h"

namespace millrace::cluster {
namespace {

constexpr Link kDefaultLink{125e6, 1e-3};
constexpr int kMaxDotsInKey = 200;
constexpr double kMaxLinkSettings = 2e8;

// A TOML table whose keys match in any letter case and must all be known.
class Table {
 public:
  Table(const toml::node& node, std::string file, const std::vector<std::string>& keys)
      : node_(&node), file_(std::move(file)) {
    if (!node.is_table()) throw InputError("{}: expected a table with keys such as {}", place(), keys[0]);
    for (const auto& [key, value] : *node.as_table()) {
      const std::string name = lower(key.str());
      require_known(name, keys, "key", place(value));
      if (!values_.emplace(name, &value).second) throw InputError("{}: {} is set twice", place(value), name);
    }
  }

  [[nodiscard]] std::string place() const { return place(*node_); }
  [[nodiscard]] std::string place(const std::string& key) const {
    return std::format("{}: {}", place(get(key)), key);
  }
  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key); }

  [[nodiscard]] const toml::node& get(const std::string& key) const {
    if (!has(key)) throw InputError("{}: {} is missing", place(), key);
    return *values_.at(key);
  }

  // A bare number comes back as text too, so that the unit parsers can say what it lacks.
  [[nodiscard]] std::string text(const std::string& key) const {
    const toml::node& node = get(key);
    if (node.is_number()) return std::format("{}", node.value_or(0.0));
    if (!node.is_string()) throw InputError("{}: expected text in quotes", place(key));
    return std::string(trim(node.as_string()->get()));
  }

  [[nodiscard]] double number(const std::string& key, double low, double high) const {
    const auto value = parse_number(text(key));
    if (!value || *value < low || *value > high) {
      throw InputError("{}: \"{}\" is not a number from {} to {}", place(key), printable(text(key)), low,
                       high);
    }
    return *value;
  }

  [[nodiscard]] int integer(const std::string& key, int low, int high) const {
    const double value = number(key, low, high);
    if (value != std::floor(value)) throw InputError("{}: {} is not a whole number", place(key), value);
    return static_cast<int>(value);
  }

  [[nodiscard]] std::uint64_t bytes(const std::string& key) const {
    return positive(parse_bytes(text(key), place(key)), key);
  }
  [[nodiscard]] double rate(const std::string& key) const {
    return positive(parse_bytes_per_s(text(key), place(key)), key);
  }

  // The tables written as [[key]], or the one written as [key].
  [[nodiscard]] std::vector<Table> tables(const std::string& key,
                                          const std::vector<std::string>& keys) const {
    std::vector<Table> tables;
    if (!has(key)) return tables;
    if (!get(key).is_array()) return {Table(get(key), file_, keys)};
    for (const toml::node& item : *get(key).as_array()) tables.emplace_back(item, file_, keys);
    return tables;
  }

 private:
  [[nodiscard]] std::string place(const toml::node& node) const {
    return std::format("{}:{}", file_, node.source().begin.line);
  }

  template <typename Number>
  [[nodiscard]] Number positive(Number value, const std::string& key) const {
    if (value <= 0) throw InputError("{}: must be above zero", place(key));
    return value;
  }

  const toml::node* node_;
  std::string file_;
  std::map<std::string, const toml::node*> values_;
};

Json to_json(const toml::node& node) {
  if (node.is_string()) return node.as_string()->get();
  if (node.is_number()) return node.value_or(0.0);
  Json json;
  if (const auto* array = node.as_array()) {
    json = Json::array();
    for (const toml::node& item : *array) json.push_back(to_json(item));
  } else if (const auto* table = node.as_table()) {
    for (const auto& [key, value] : *table) json[lower(key.str())] = to_json(value);
  }
  return json;
}

std::vector<Device> read_devices(const Table& file) {
  std::vector<Device> devices;
  std::set<std::string> names;
  for (const Table& table :
       file.tables("devices", {"name", "memory", "memory_bandwidth", "tflops", "memory_efficiency",
                               "compute_efficiency", "interconnect"})) {
    Device device{.name = table.text("name"),
                  .memory_bytes = table.bytes("memory"),
                  .memory_bytes_per_s = table.rate("memory_bandwidth"),
                  .flops = table.number("tflops", 1e-4, 1e6) * 1e12};
    if (table.has("memory_efficiency"))
      device.memory_efficiency = table.number("memory_efficiency", 0.001, 1);
    if (table.has("compute_efficiency"))
      device.compute_efficiency = table.number("compute_efficiency", 0.001, 1);
    if (table.has("interconnect")) device.interconnect_bytes_per_s = table.rate("interconnect");
    if (!names.insert(plain_name(device.name)).second) {
      throw InputError("{}: duplicate device \"{}\"", table.place("name"), printable(device.name));
    }
    devices.push_back(std::move(device));
  }
  return devices;
}

Machine read_machine(const Table& table) {
  Machine machine;
  if (table.has("profile")) {
    machine.profile =
        std::make_shared<Profile>(profile_from_json(to_json(table.get("profile")), table.place("profile")));
  }
  const bool needs_no_device = machine.profile && !table.has("device");
  machine.type = table.text(needs_no_device ? "name" : "device");
  machine.place = needs_no_device ? table.place() : table.place("device");
  machine.name = table.has("name") ? table.text("name") : lower(machine.type);
  if (machine.name.empty() || lower(machine.name) == "coordinator") {
    throw InputError("{}: a machine's name cannot be empty or \"coordinator\"", table.place());
  }
  if (table.has("region")) machine.region = table.text("region");
  if (table.has("memory")) machine.memory_bytes = table.bytes("memory");
  if (table.has("host_memory")) machine.host.memory_bytes = table.bytes("host_memory");
  if (table.has("host_bandwidth")) machine.host.bytes_per_s = table.rate("host_bandwidth");
  if (table.has("max_layers")) machine.max_layers = table.integer("max_layers", 0, 100'000);
  if (table.has("price_per_hour")) machine.price_per_hour = table.number("price_per_hour", 0, 1e9);
  if (table.has("nic")) machine.nic_bytes_per_s = table.rate("nic");
  return machine;
}

// What [[links]] may name: machines, groups, regions and the coordinator.
class Endpoints {
 public:
  void add(const std::string& name, int index) { members_[lower(name)].insert(index); }

  [[nodiscard]] const std::set<int>& find(const std::string& name, const std::string& place) const {
    if (!members_.contains(lower(name))) {
      std::vector<std::string> known;
      known.reserve(members_.size());
      for (const auto& entry : members_) known.push_back(entry.first);
      require_known(name, known, "machine, group or region", place);
    }
    // A machine's own name wins over one that differs from it only in letter case.
    const auto exact = machines_.find(name);
    return exact != machines_.end() ? exact->second : members_.at(lower(name));
  }

  bool add_machine(const std::string& name, int index) {
    add(name, index);
    return machines_.emplace(name, std::set<int>{index}).second;
  }

 private:
  std::map<std::string, std::set<int>> members_{{"coordinator", {kCoordinator}}};
  std::map<std::string, std::set<int>> machines_;
};

std::vector<Machine> read_machines(const Table& file, Endpoints& endpoints) {
  std::vector<Machine> machines;
  for (const Table& table :
       file.tables("machines", {"device", "name", "count", "region", "memory", "host_memory",
                                "host_bandwidth", "max_layers", "price_per_hour", "nic", "profile"})) {
    const Machine group = read_machine(table);
    const int count = table.has("count") ? table.integer("count", 0, kMaxMachines) : 1;
    if (std::ssize(machines) + count > kMaxMachines) {
      throw InputError("{}: more than the limit of {} machines", table.place(), kMaxMachines);
    }
    for (int i = 0; i < count; ++i) {
      const int index = static_cast<int>(machines.size());
      Machine& machine = machines.emplace_back(group);
      if (count > 1) machine.name = std::format("{}-{}", group.name, i);
      if (!endpoints.add_machine(machine.name, index)) {
        throw InputError("{}: duplicate name \"{}\"; give each [[machines]] a name of its own", table.place(),
                         printable(machine.name));
      }
      endpoints.add(group.name, index);
      if (!group.region.empty()) endpoints.add(group.region, index);
    }
  }
  if (machines.empty()) throw InputError("{}: there are no [[machines]]", file.place());
  return machines;
}

// The parts of a link that a table sets.
struct LinkChange {
  explicit LinkChange(const Table& table) {
    if (table.has("bandwidth"))
      bytes_per_s = lower(table.text("bandwidth")) == "none" ? 0 : table.rate("bandwidth");
    if (table.has("latency")) latency_s = parse_seconds(table.text("latency"), table.place("latency"));
  }
  [[nodiscard]] Link applied_to(const Link& link) const {
    return {bytes_per_s.value_or(link.bytes_per_s), latency_s.value_or(link.latency_s)};
  }

  std::optional<double> bytes_per_s;
  std::optional<double> latency_s;
};

Link read_default_link(const Table& file, const std::string& key, Link link) {
  for (const Table& table : file.tables(key, {"bandwidth", "latency"}))
    link = LinkChange(table).applied_to(link);
  return link;
}

void apply_regions(const Table& file, Cluster& cluster, Endpoints& endpoints) {
  std::vector<std::string> regions = {lower(cluster.machine(0).region)};  // The coordinator's comes first.
  for (const Machine& machine : cluster.machines()) regions.push_back(lower(machine.region));
  for (const Table& table : file.tables("coordinator", {"region"})) regions[0] = lower(table.text("region"));
  if (!regions[0].empty()) endpoints.add(regions[0], kCoordinator);
  const Link far =
      read_default_link(file, "between_regions", read_default_link(file, "network", kDefaultLink));
  for (int from = kCoordinator; from < cluster.size(); ++from) {
    for (int to = kCoordinator; to < cluster.size(); ++to) {
      if (regions[from + 1] != regions[to + 1]) cluster.set_link(from, to, far);
    }
  }
}

void apply_overrides(const Table& file, Cluster& cluster, const Endpoints& endpoints) {
  double settings = 0;
  for (const Table& table : file.tables("links", {"from", "to", "between", "bandwidth", "latency"})) {
    const LinkChange change(table);
    const auto apply = [&](const std::string& from_name, const std::string& to_name) {
      const std::set<int>& receivers = endpoints.find(to_name, table.place());
      for (const int from : endpoints.find(from_name, table.place())) {
        settings += receivers.size();
        if (settings > kMaxLinkSettings) throw InputError("{}: [[links]] set too many links", table.place());
        for (const int to : receivers) {
          if (from != to) cluster.set_link(from, to, change.applied_to(cluster.link(from, to)));
        }
      }
    };
    if (!table.has("between")) {
      apply(table.text("from"), table.text("to"));
      continue;
    }
    const toml::array* ends = table.get("between").as_array();
    if (ends == nullptr || ends->size() != 2 || !ends->is_homogeneous<std::string>() || table.has("from") ||
        table.has("to")) {
      throw InputError("{}: expected two names, as in [\"a\", \"b\"], and no from or to",
                       table.place("between"));
    }
    const auto end = [&](int index) { return std::string(trim((*ends)[index].as_string()->get())); };
    apply(end(0), end(1));
    apply(end(1), end(0));
  }
}

}  // namespace

toml::table parse_toml(const std::string& content, const fs::path& path) {
  // toml++ limits the nesting of brackets, but recurses without limit into a.b.c.
  int dots = 0;
  for (const char c : content) {
    dots = c == '\n' || c == ',' ? 0 : dots + (c == '.' ? 1 : 0);
    if (dots > kMaxDotsInKey)
      throw InputError("{}: keys nest more than {} deep", path.string(), kMaxDotsInKey);
  }
  try {
    return toml::parse(content);
  } catch (const toml::parse_error& error) {
    const auto lines = split(content, '\n');
    const std::size_t line = std::clamp<std::size_t>(error.source().begin.line, 1, lines.size());
    throw InputError("{}:{}: not valid TOML at `{}` (names and amounts go in quotes, as in \"8GB\"): {}",
                     path.string(), line, printable(trim(lines[line - 1]).substr(0, 80)),
                     printable(error.description()));
  }
}

Cluster read_toml_cluster(const fs::path& path) {
  const toml::table root = parse_toml(read_text(path), path);
  const Table file(root, path.string(),
                   {"machines", "version", "network", "between_regions", "coordinator", "links", "devices"});
  if (file.has("version") && file.text("version") != std::to_string(kClusterVersion)) {
    throw InputError("{}: this program reads version {}", file.place("version"), kClusterVersion);
  }
  Endpoints endpoints;
  Cluster cluster(read_machines(file, endpoints), read_default_link(file, "network", kDefaultLink));
  cluster.devices = read_devices(file);
  apply_regions(file, cluster, endpoints);
  apply_overrides(file, cluster, endpoints);
  return cluster;
}

}  // namespace millrace::cluster
