#pragma once

#include <optional>
#include <string>

#include "base/files.h"
#include "import/remote_model.h"
#include "model/shape.h"

namespace millrace::import {

// The GGUF file (the first, if split) for MODEL as a user types it: a GGUF file, a folder of safetensors, or
// a Hugging Face name, `owner/repo[@revision][:Q4_K_M]`. Downloads and converts what the caches lack, showing
// progress; concurrent runs wait for each other. Without `quantization`, a GGUF stays as it is and
// safetensors become F16. Throws InputError for a bad model, and Error if the network or the disk fails.
fs::path prepare_model(const std::string& model, std::optional<model::Quantization> quantization = {});

// Opens MODEL on the hub, if it is a language model's GGUF that has not been downloaded and can be used as it
// is.
std::optional<RemoteModel> find_remote(const std::string& model,
                                       std::optional<model::Quantization> quantization);

// The shape that prepare_model would give, or a built-in shape by its name. Downloads no weights.
model::Shape find_shape(const std::string& model, std::optional<model::Quantization> quantization = {});

}  // namespace millrace::import
