#pragma once

#include <string>

#include "import/hub.h"
#include "model/shape.h"

namespace millrace::import {

// The shape of a GGUF model on the hub, from the first few megabytes of its files.
model::Shape remote_gguf_shape(const HubRepository& repository, const std::string& gguf);

}  // namespace millrace::import
