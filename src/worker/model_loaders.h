#pragma once

#include "wire/secret.h"
#include "worker/measurer.h"
#include "worker/platform.h"

namespace millrace::worker {

// The bytes that a worker offers of its device, and for a GPU, of the main memory beside it.
std::uint64_t memory_on_offer(const Options& options);
std::uint64_t host_memory_on_offer(const Options& options);

// Measures a model on the real device, or throws. The options and the key must outlive the result.
std::shared_ptr<const ModelLoader> measure_model(const wire::ModelT& model, const Options& options,
                                                 const wire::Key& key, Measurer& measurer);

}  // namespace millrace::worker
