#include "worker/measurer.h"

#include <chrono>

#include "base/log.h"
#include "base/system.h"
#include "model/digest.h"

namespace millrace::worker {
namespace {

// Timing a large model's layers would take much of a worker's restart, so its profile is cached for a day.
cluster::Profile recent_profile(const model::Shape& shape, model::KvType kv_type, const Options& options) {
  constexpr std::uint64_t kLargeModelBytes = 4'000'000'000;
  const auto fresh = [&] {
    return profile_of(engine::measure(shape, {options.device.name, options.threads, kv_type}));
  };
  if (shape.weight_bytes() < kLargeModelBytes) return fresh();
  const engine::Device& device = options.device;
  const fs::path folder =
      cache_directory() / "timings" /
      model::sha256_of(std::format("{} {} {} {} {} {} {} {}", host_name(), device.name, device.description,
                                   device.kernels, options.threads, usable_cores(), kv_type_name(kv_type),
                                   shape.outline.header));
  try {
    for (const fs::directory_entry& kept : fs::directory_iterator(folder.parent_path())) {
      if (fs::file_time_type::clock::now() - kept.last_write_time() > std::chrono::days(1))
        fs::remove_all(kept);
    }
    return cluster::read_profile(folder);
  } catch (const std::exception& error) {
    log::debug("no recent profile: {}", error.what());
  }
  const cluster::Profile profile = fresh();
  cluster::write_profile(folder, profile);
  return profile;
}

}  // namespace

// Other models may have left too little GPU memory to time this model. Its profile is then estimated from how
// fast the GPU ran the last model that was timed.
cluster::Profile Measurer::profile_on_gpu(const model::Shape& shape, model::KvType kv_type,
                                          const cluster::Footprint& model, const Options& options) {
  const cluster::Profile usual = roofline(*cluster::find_device("RTX 4090"), model);
  const engine::Device device = engine::find_device(options.device.name);
  if (slowness_ && device.free_bytes < 3 * device.working_bytes + 2 * model.totals({0, 1}).weight_bytes)
    return slowed(usual, *slowness_);
  cluster::Profile profile = recent_profile(shape, kv_type, options);
  slowness_ = profile.decode.at(1) / usual.decode.at(1);
  return profile;
}

Costs Measurer::measure(const model::Shape& shape, model::KvType kv_type, int context, const Options& options,
                        std::uint64_t host_memory_bytes) {
  const std::lock_guard alone(mutex_);
  Costs costs{.model = cluster::footprint_of(shape, kv_type, context)};
  if (!options.timed_profile.empty()) {
    costs.profile = cluster::read_profile(options.timed_profile);
    return costs;
  }
  costs.profile = options.device.gpu ? profile_on_gpu(shape, kv_type, costs.model, options)
                                     : recent_profile(shape, kv_type, options);
  costs.profile.model = costs.model.typed_name();
  costs.profile.device = options.device.description;
  if (host_memory_bytes > 0 && (costs.model.arithmetic.expert_bytes > 0 || costs.model.needs_snapshots))
    costs.host = {host_memory_bytes, engine::measure_main_memory(options.threads)};
  return costs;
}

}  // namespace millrace::worker
