#include "harvest/client/describe.h"

#include <cerrno>
#include <charconv>
#include <chrono>
#include <format>

#include "base/system.h"
#include "base/text.h"
#include "harvest/client/cuda.h"

namespace millrace::harvest {
namespace {

void describe_device(const std::string& given, StageInfo& info) {
  const std::string device = lower(trim(given));
  info.device.assign(device);
  if (device == "cpu" || device.starts_with("cpu:")) {
    info.kind = DeviceKind::kCpu;
    info.device_id.assign("cpu");
    return;
  }
  if (device.starts_with("emulated:")) {
    info.kind = DeviceKind::kEmulated;
    info.device_id.assign(device);
    return;
  }
  int ordinal = device == "cuda" ? 0 : -1;
  const char* end = device.data() + device.size();
  if (device.starts_with("cuda:") && std::from_chars(device.data() + 5, end, ordinal).ptr != end)
    ordinal = -1;
  if (ordinal < 0) {
    throw std::invalid_argument(std::format("device '{}' is not cpu, cuda:N or emulated:NAME", given));
  }
  info.kind = DeviceKind::kCuda;
  info.ordinal = ordinal;
  info.device_id.assign(cuda::device_uuid(ordinal).value_or(""));
}

}  // namespace

StageInfo describe_stage(const StageOptions& options) {
  if (!(options.slowdown_budget >= 0 && options.slowdown_budget <= 1)) {
    throw std::invalid_argument("slowdown_budget must be a share from 0 to 1, such as 0.01");
  }
  if (!(options.latency_budget_s >= 0)) throw std::invalid_argument("latency_budget_s must not be negative");
  if (options.index < 0 || options.stage_count < 1) {
    throw std::invalid_argument("index must be at least 0, and stage_count at least 1");
  }
  StageInfo info{.index = options.index,
                 .stage_count = options.stage_count,
                 .memory_bytes = options.memory_bytes,
                 .slowdown_budget = options.slowdown_budget,
                 .latency_budget_s = options.latency_budget_s,
                 .created_s = monotonic_seconds()};
  info.id.assign(std::format("{}-{}", std::chrono::system_clock::now().time_since_epoch().count(), getpid()));
  info.job.assign(options.job.empty() ? program_invocation_short_name : options.job);
  describe_device(options.device, info);
  sched_getaffinity(0, sizeof info.cores, &info.cores);
  return info;
}

}  // namespace millrace::harvest
