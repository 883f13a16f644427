#include "engine/devices.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/system_files.h"
#include "base/text.h"
#include "engine/cpu/choice.h"
#include "llama/runtime.h"

namespace millrace::engine {
namespace {

constexpr int kPercentOfMainMemory = 85;
constexpr std::uint64_t kMainWorkingBytes = 512 << 20;

// The larger a GPU, the larger the batches that it needs to be kept busy.
std::uint64_t working_bytes_for(std::uint64_t total_bytes) {
  return std::min(std::clamp<std::uint64_t>(total_bytes / 36, 400'000'000, 2'400'000'000), total_bytes / 8);
}

struct FoundDevice {
  std::string name;
  ggml_backend_dev_t handle;
};

FoundDevice cpu_device() {
  llama::start();
  return {"cpu", ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)};
}

std::vector<FoundDevice> discover() {
  for (const std::string& failure : llama::start_gpus()) log::warning("{}", failure);
  std::vector<FoundDevice> known;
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
  known.push_back(cpu_device());
  return known;
}

const std::vector<FoundDevice>& known_devices() {
  static const std::vector<FoundDevice> known = discover();
  return known;
}

FoundDevice known_device(std::string_view name) {
  const std::string wanted = lower(trim(name));
  if (wanted == "cpu") return cpu_device();
  std::vector<std::string> names;
  for (const FoundDevice& known : known_devices()) {
    if (known.name == wanted || known.name == wanted + ":0") return known;
    names.push_back(known.name);
  }
  throw InputError("there is no device '{}'; this build, on this machine, has: {}", printable(name),
                   join(names, ", "));
}

std::string cpu_kernel_names(ggml_backend_dev_t device) {
  std::string names;
  const auto features =
      llama::backend_function<ggml_backend_get_features_t>(device, "ggml_backend_get_features");
  for (const auto* feature = features(ggml_backend_dev_backend_reg(device)); feature->name != nullptr;
       ++feature) {
    constexpr std::string_view kShown[] = {"AVX",         "AVX2",     "AVX_VNNI", "AVX512",
                                           "AVX512_VNNI", "AMX_INT8", "NEON",     "DOTPROD",
                                           "MATMUL_INT8", "SVE",      "VSX",      "RISCV_V"};
    if (std::ranges::count(kShown, feature->name) > 0) names += std::format(" {}", feature->name);
  }
  if (const cpu::Kernels* own = cpu::chosen_kernels()) names += std::format(", Millrace {}", own->name);
  return names;
}

Device describe(const FoundDevice& known) {
  const bool gpu = known.name != "cpu";
  const std::string back_end = ggml_backend_reg_name(ggml_backend_dev_backend_reg(known.handle));
  return {.name = known.name,
          .description = std::string(trim(ggml_backend_dev_description(known.handle))),
          .kernels = std::format("llama.cpp {}{}", llama::version(),
                                 gpu ? ' ' + back_end : cpu_kernel_names(known.handle)),
          .gpu = gpu,
          .unified = ggml_backend_dev_type(known.handle) == GGML_BACKEND_DEVICE_TYPE_IGPU ||
                     known.name.starts_with("metal"),
          .handles = {known.handle}};
}

Device with_memory(Device device) {
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  ggml_backend_dev_memory(device.handles[0], &free_bytes, &total_bytes);
  device.free_bytes = free_bytes;
  device.total_bytes = total_bytes;
  const bool is_main_memory = !device.gpu || device.unified;
  if (const MemoryUse host = ControlGroups().memory(); host.total_bytes > 0 && is_main_memory) {
    device.free_bytes = std::min<std::uint64_t>(device.free_bytes, host.free_bytes());
    device.total_bytes = std::min<std::uint64_t>(device.total_bytes, host.total_bytes);
  }
  // Besides a stage's working memory, a GPU's back end has pools and graphs of its own.
  if (device.gpu) device.working_bytes = working_bytes_for(device.total_bytes);
  device.usable_bytes = device.free_bytes - std::min(device.free_bytes, device.working_bytes * 7 / 5);
  // Other programs need main memory too. Where there is little of it, so do the worker itself and its
  // batches.
  if (is_main_memory) {
    const std::uint64_t for_batches = std::min(kMainWorkingBytes, device.usable_bytes / 5 * 2);
    device.usable_bytes =
        std::min(device.usable_bytes / 100 * kPercentOfMainMemory, device.usable_bytes - for_batches);
  }
  return device;
}

}  // namespace

std::vector<Device> list_devices() {
  std::vector<Device> devices;
  for (const FoundDevice& known : known_devices()) devices.push_back(describe(known));
  return devices;
}

Device find_device(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, ',');
  Device all = with_memory(describe(known_device(parts.empty() ? name : parts[0])));
  if (parts.size() < 2) return all;
  const std::string kind = all.name.substr(0, all.name.find(':') + 1);
  for (const std::string_view part : std::span(parts).subspan(1)) {
    const Device one = with_memory(
        describe(known_device(part.find(':') == part.npos ? kind + std::string(trim(part)) : part)));
    if (!all.gpu || !one.name.starts_with(kind) || std::ranges::count(all.handles, one.handles[0]) > 0)
      throw InputError("'{}' must name different GPUs of one kind, as in cuda:0,1", printable(name));
    all.name += ',' + one.name.substr(kind.size());
    all.handles.push_back(one.handles[0]);
    for (const auto bytes :
         {&Device::free_bytes, &Device::total_bytes, &Device::usable_bytes, &Device::working_bytes})
      all.*bytes = std::min(all.*bytes, one.*bytes);
  }
  // Each GPU gets an equal share of the model, so the GPU with the least memory sets the size of all shares.
  for (const auto bytes : {&Device::free_bytes, &Device::total_bytes, &Device::usable_bytes})
    all.*bytes *= parts.size();
  all.description = std::format("{} of {}", parts.size(), all.description);
  return all;
}

}  // namespace millrace::engine
