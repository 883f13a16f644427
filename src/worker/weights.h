#pragma once

#include <atomic>

#include "model/model_file.h"
#include "wire/client.h"
#include "worker/options.h"

namespace millrace::worker {

// Keeps the coordinator's metadata part in the cache, and opens it.
model::ModelFile open_metadata(const std::vector<std::uint8_t>& bytes);

struct Weights {
  model::ModelFile model;
  std::uint64_t fetched_bytes = 0;
};

// The parts that `assign` lists: from a model file on this machine if one has the same hashes, else from the
// cache, fetching what it lacks. A transfer that is cut off resumes; one that fails leaves nothing behind.
// A group's member fetches only its share of each.
// Throws wire::LinkError if the coordinator goes away or `cancelled` is set, and Error otherwise.
Weights obtain_weights(const wire::AssignT& assign, const model::Shape& shape, const Options& options,
                       const wire::Key& key, const std::atomic<bool>& cancelled);

}  // namespace millrace::worker
