#pragma once

#include <string>
#include <vector>

#include "import/gguf_writer.h"
#include "model/hyperparameters.h"

namespace millrace::import {

// The files besides the weights that an import reads, where they exist.
const std::vector<std::string>& checkpoint_side_files();

// Needs only config.json. Throws InputError if the weights could not be imported.
model::Hyperparameters importable_hyperparameters(const fs::path& folder);

// Maps a folder that transformers saved onto GGUF's names and layouts, and checks it against its config.
Conversion convert_checkpoint(const fs::path& folder, const std::string& name,
                              model::Quantization quantization);

}  // namespace millrace::import
