#pragma once

#include "base/files.h"
#include "model/hyperparameters.h"
#include "model/metadata.h"

namespace millrace::import {

inline constexpr const char* kToolTemplate = "additional_chat_templates/tool_use.jinja";

// Adds the tokenizer, special tokens and chat templates of the checkpoint in `folder` under libllama's keys.
// What those cannot say goes under millrace.tokenizer.* (see docs/models.md).
void write_tokenizer(const fs::path& folder, const model::Hyperparameters& parameters,
                     model::Metadata& metadata);

}  // namespace millrace::import
