#pragma once

#include <map>
#include <optional>

#include "model/shape.h"
#include "wire/frame.h"

namespace millrace::coordinator {

// What workers are told of a model. Its weights are in parts, named by their hashes.
struct Listing {
  std::string hash;  // Of all the parts' hashes.
  std::map<model::Part, wire::PartT> parts;
  std::optional<wire::HubT> hub;  // If the coordinator has only the header.
  std::string path;               // Otherwise.
  // Of a language model. An embedding model is one part, its file.
  model::Shape shape;
  std::vector<std::uint8_t> metadata;

  void put_source(wire::AssignT& assign) const {
    assign.path = path;
    if (hub) assign.hub = std::make_unique<wire::HubT>(*hub);
  }
};

}  // namespace millrace::coordinator
