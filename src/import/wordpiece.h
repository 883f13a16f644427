#pragma once

#include "base/files.h"
#include "model/metadata.h"

namespace millrace::import {

// Writes the tokenizer of a BERT's folder, for a model of `size` tokens, as text::WordPiece reads it. With
// `lowers_case`, text is put in lower case whatever the tokenizer says. Throws InputError naming any setting
// that would give other ids.
void write_wordpiece(const fs::path& folder, int size, bool lowers_case, model::Metadata& metadata);

}  // namespace millrace::import
