#pragma once

#include "worker/fetcher.h"

namespace millrace::worker {

// Keeps the coordinator's metadata part in the cache, and opens it.
model::ModelFile open_metadata(const std::vector<std::uint8_t>& bytes);

struct Weights {
  model::ModelFile model;
  std::uint64_t fetched_bytes = 0;
};

// The parts that `assign` lists: in place, from a model file on this machine that has the same hashes, or
// else from the cache, fetching what it lacks. A group's member fetches only its share of each. Throws Error.
Weights obtain_weights(const wire::AssignT& assign, const model::Shape& shape, const FetchContext& context);

// The same for an embedding model, which is one part: its file, and the bytes that were fetched.
std::pair<fs::path, std::uint64_t> obtain_whole_file(const wire::AssignT& assign,
                                                     const FetchContext& context);

}  // namespace millrace::worker
