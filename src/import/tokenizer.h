#pragma once

#include "base/files.h"
#include "model/metadata.h"
#include "model/shape.h"

namespace millrace::import {

// Adds the tokenizer, special tokens and chat templates of the checkpoint in `folder` under libllama's keys.
// What those cannot say goes under millrace.tokenizer.* (see docs/models.md).
void write_tokenizer(const fs::path& folder, const model::Shape& shape, model::Metadata& metadata);

}  // namespace millrace::import
