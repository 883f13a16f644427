#pragma once

#include "import/gguf_writer.h"
#include "model/model_file.h"

namespace millrace::import {

// The same model in one file, with its matrices stored as `quantization`.
Conversion requantize(const model::ModelFile& file, model::Quantization quantization);

}  // namespace millrace::import
