#include "cluster/files.h"

#include <map>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cluster/helix_costs.h"
#include "cluster/names.h"
#include "cluster/readers.h"

namespace millrace::cluster {
namespace {

void require_connected(const Cluster& cluster, bool outward) {
  std::vector<bool> reached(cluster.size());
  std::vector<int> open = {kCoordinator};
  while (!open.empty()) {
    const int at = open.back();
    open.pop_back();
    for (int next = 0; next < cluster.size(); ++next) {
      if (reached[next] || !(outward ? cluster.link(at, next) : cluster.link(next, at)).exists()) continue;
      reached[next] = true;
      open.push_back(next);
    }
  }
  for (int i = 0; i < cluster.size(); ++i) {
    if (reached[i]) continue;
    const std::string name = std::format("machine \"{}\"", printable(cluster.name(i)));
    throw InputError("{}: the cluster is disconnected: no links lead from {} to {}", cluster.machine(i).place,
                     outward ? "the coordinator" : name, outward ? name : "the coordinator");
  }
}

bool is_for(const Profile& profile, const Footprint& model) {
  const std::string name = plain_name(profile.model);
  return name.empty() || name == plain_name(model.name) || name == plain_name(model.typed_name());
}

[[noreturn]] void refuse_unknown_device(const Cluster& cluster, const Machine& machine,
                                        const fs::path& profiles) {
  std::vector<std::string> known;
  for (const auto* devices : {&cluster.devices, &catalogue()}) {
    for (const Device& device : *devices) known.push_back(device.name);
  }
  if (!profiles.empty()) {
    for (const auto& entry : fs::directory_iterator(profiles)) {
      if (entry.is_directory()) known.push_back(entry.path().filename().string());
    }
  }
  const std::string type = machine.type.substr(0, 100);
  throw InputError(
      "{}: unknown device \"{}\"; did you mean \"{}\"? `millrace plan --list-devices` shows the catalogue",
      machine.place, printable(type), printable(nearest(type, known)));
}

}  // namespace

Cluster read_cluster(const fs::path& path) {
  Cluster cluster =
      lower(path.extension().string()) == ".ini" ? read_helix_cluster(path) : read_toml_cluster(path);
  require_connected(cluster, true);
  require_connected(cluster, false);
  return cluster;
}

void attach_profiles(Cluster& cluster, const Footprint& model, const fs::path& profiles, bool required) {
  if (!profiles.empty() && !fs::is_directory(profiles)) {
    throw InputError("{}: expected a folder with a profile folder for each machine type", profiles.string());
  }
  std::map<std::string, std::shared_ptr<const Profile>> measured;
  std::map<std::string, std::shared_ptr<const Profile>> estimated;
  std::set<std::string> warned;
  for (int i = 0; i < cluster.size(); ++i) {
    Machine& machine = cluster.machine(i);
    const auto device = find_device(machine.type, cluster.devices);
    const auto [own, first_of_type] = measured.try_emplace(plain_name(machine.type));
    if (first_of_type && !profiles.empty()) {
      if (const auto folder = find_entry(profiles, machine.type)) {
        own->second = std::make_shared<Profile>(read_profile(*folder));
      } else if (device && !machine.profile) {
        log::warning("{} has no folder for {}, so its costs come from the catalogue", profiles.string(),
                     machine.type);
      }
    }
    machine.is_gpu = device && device->is_gpu;
    if (device) machine.cache_factor = model.cache_copies(model.spans_gpus ? device->count : 1);
    if (own->second) machine.profile = own->second;
    if (machine.profile && !is_for(*machine.profile, model) && warned.insert(machine.profile->model).second) {
      log::warning("the profile of {} was measured with {}, not {}, so its times may be far off",
                   printable(machine.name), printable(machine.profile->model), printable(model.typed_name()));
    }
    if (device && !machine.profile) {
      machine.is_estimated = true;
      auto& shared = estimated[device->name];
      if (!shared) shared = std::make_shared<Profile>(roofline(*device, model));
      machine.profile = shared;
    }
    if (device && machine.memory_bytes == 0) {
      machine.memory_bytes =
          static_cast<std::uint64_t>(kUsableMemoryShare * device->count * device->memory_bytes);
    }
    if (!required) continue;
    if (!machine.profile) refuse_unknown_device(cluster, machine, profiles);
    if (machine.memory_bytes == 0 && !HelixCosts::of(machine)) {
      throw InputError("{}: machine \"{}\" needs a memory size, as in memory = \"8GB\"", machine.place,
                       printable(machine.name));
    }
  }
}

}  // namespace millrace::cluster
