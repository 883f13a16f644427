#include "engine/devices.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "engine/backend.h"
#include "engine/cpu/choice.h"
#include "engine/host_memory.h"

namespace millrace::engine {
namespace {

struct Known {
  std::string name;
  ggml_backend_dev_t handle;
};

void forward_log(ggml_log_level level, const char* text, void* /*user*/) {
  if (level == GGML_LOG_LEVEL_ERROR) return log::error("ggml: {}", trim(text));
  log::debug("ggml: {}", trim(text));
}

// A portable build has no backend linked in. ggml's own search would try the current folder too.
void load_backends() {
  const std::filesystem::path folder = sibling_program("millrace-worker").parent_path();
  for (const auto& place : {folder, folder / "../lib/millrace", folder / "../lib"}) {
    ggml_backend_load_all_from_path(place.c_str());
    if (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) != nullptr) return;
  }
  throw Error("none of ggml's CPU backends was found in {} or its ../lib", folder.string());
}

std::vector<Known> discover() {
  ggml_log_set(forward_log, nullptr);
  if (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) == nullptr) load_backends();
  std::vector<Known> known;
  for (std::size_t r = 0; r < ggml_backend_reg_count(); ++r) {
    ggml_backend_reg_t registry = ggml_backend_reg_get(r);
    const std::string kind = lower(ggml_backend_reg_name(registry));
    for (std::size_t i = 0; i < ggml_backend_reg_dev_count(registry); ++i) {
      ggml_backend_dev_t device = ggml_backend_reg_dev_get(registry, i);
      const auto type = ggml_backend_dev_type(device);
      if (type != GGML_BACKEND_DEVICE_TYPE_GPU && type != GGML_BACKEND_DEVICE_TYPE_IGPU) continue;
      known.push_back({std::format("{}:{}", kind == "mtl" ? "metal" : kind, i), device});
    }
  }
  known.push_back({"cpu", ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)});
  return known;
}

const std::vector<Known>& known_devices() {
  static const std::vector<Known> known = discover();
  return known;
}

const Known& known_device(std::string_view name) {
  const std::string wanted = lower(trim(name));
  std::vector<std::string> names;
  for (const Known& known : known_devices()) {
    if (known.name == wanted || known.name == wanted + ":0") return known;
    names.push_back(known.name);
  }
  throw InputError("there is no device '{}'; this build, on this machine, has: {}", printable(name),
                   join(names, ", "));
}

std::string cpu_kernel_names(ggml_backend_dev_t device) {
  std::string names;
  const auto features = backend_function<ggml_backend_get_features_t>(device, "ggml_backend_get_features");
  for (const auto* feature = features(ggml_backend_dev_backend_reg(device)); feature->name != nullptr;
       ++feature) {
    constexpr std::string_view kShown[] = {"AVX",         "AVX2",     "AVX_VNNI", "AVX512",
                                           "AVX512_VNNI", "AMX_INT8", "NEON",     "DOTPROD",
                                           "MATMUL_INT8", "SVE",      "VSX",      "RISCV_V"};
    if (std::ranges::count(kShown, feature->name) > 0) names += std::format(" {}", feature->name);
  }
  if (names.empty()) names = " without vector kernels";
  if (const cpu::Kernels* own = cpu::chosen_kernels()) names += std::format(", Millrace {}", own->name);
  return names;
}

Device describe(const Known& known) {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  ggml_backend_dev_memory(known.handle, &free_bytes, &total_bytes);
  Device device{known.name,
                std::string(trim(ggml_backend_dev_description(known.handle))),
                std::format("ggml {}", ggml_version()),
                known.name != "cpu",
                free_bytes,
                total_bytes};
  if (device.gpu) {
    device.kernels += std::format(" {}", ggml_backend_reg_name(ggml_backend_dev_backend_reg(known.handle)));
    device.free_bytes -= std::min<std::uint64_t>(device.free_bytes / 6, 1'500'000'000);  // Working memory.
  } else {
    device.kernels += cpu_kernel_names(known.handle);
    limit_to_available(device.free_bytes, device.total_bytes);
  }
  return device;
}

}  // namespace

std::vector<Device> list_devices() {
  std::vector<Device> devices;
  for (const Known& known : known_devices()) devices.push_back(describe(known));
  return devices;
}

Device find_device(std::string_view name) { return describe(known_device(name)); }

ggml_backend_dev_t device_named(std::string_view name) { return known_device(name).handle; }

}  // namespace millrace::engine
