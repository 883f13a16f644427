#pragma once

#include <string>
#include <vector>

#include "import/gguf_writer.h"

// BERT as sentence-transformers uses it: to embed a passage, or with a classifier to rank a pair.
namespace millrace::import {

bool is_bert(const fs::path& folder);  // Needs only config.json.

// The files besides the weights that an import reads, where they exist. Some are listed only once the files
// that name them are in `folder`.
std::vector<std::string> bert_side_files(const fs::path& folder);

// Throws InputError for whatever sentence-transformers would run differently.
Conversion convert_bert(const fs::path& folder, const std::string& name, model::Quantization quantization);

}  // namespace millrace::import
