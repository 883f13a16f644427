#pragma once

#include <mutex>
#include <optional>

#include "worker/costs.h"
#include "worker/options.h"

namespace millrace::worker {

// Finds what each model costs on the worker's device. Any thread may call it, and calls take turns.
class Measurer {
 public:
  Costs measure(const model::Shape& shape, model::KvType kv_type, int context, const Options& options,
                std::uint64_t host_memory_bytes);

 private:
  cluster::Profile profile_on_gpu(const model::Shape& shape, model::KvType kv_type,
                                  const cluster::Footprint& model, const Options& options);

  std::mutex mutex_;
  // This GPU's decode time as a multiple of a reference GPU's estimate, for the last model that was timed.
  std::optional<double> slowness_;
};

}  // namespace millrace::worker
