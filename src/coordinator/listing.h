#pragma once

#include <map>
#include <optional>

#include "model/shape.h"
#include "wire/frame.h"

namespace millrace::coordinator {

// What workers are told of a model. Its weights are in parts, named by their hashes.
struct Listing {
  std::string hash;  // The hash of all the parts' hashes.
  std::map<model::Part, wire::PartT> parts;
  std::optional<wire::HubT> hub;  // Where the weights are, if the coordinator has only the header.
  std::string path;               // The coordinator's own file, if it has one.

  // A language model has a shape and metadata.
  model::Shape shape;
  std::vector<std::uint8_t> metadata;

  // An embedding or reranking model has this instead of a shape and metadata. Its only part is its file.
  struct Embedder {
    int layers = 0;
    int width = 0;  // How many values it gives for a passage.
    std::uint64_t memory_bytes = 0;
  };
  std::optional<Embedder> embedder;
};

}  // namespace millrace::coordinator
