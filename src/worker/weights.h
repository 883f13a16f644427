#pragma once

#include "worker/fetcher.h"

namespace millrace::worker {

// Keeps the coordinator's metadata part in the cache, and opens it.
model::ModelFile open_metadata(const std::vector<std::uint8_t>& bytes);

// A stage's opened weights, and how many of their bytes had to be fetched.
struct Weights {
  model::ModelFile model;
  std::uint64_t fetched_bytes = 0;
};

// Opens the parts that `assign` lists. A model file on this machine that has the same hashes is used in
// place. Otherwise the parts come from the cache, and missing ones are fetched. A group's member fetches only
// its share of each part. Throws Error.
Weights obtain_weights(const wire::AssignT& assign, const model::Shape& shape, const FetchContext& context);

// Like obtain_weights(), for an embedding model, whose only part is its file. Returns the file's path and how
// many bytes were fetched.
std::pair<fs::path, std::uint64_t> obtain_whole_file(const wire::AssignT& assign,
                                                     const FetchContext& context);

}  // namespace millrace::worker
