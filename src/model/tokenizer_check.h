#pragma once

#include "model/metadata.h"

namespace millrace::model {

// Throws InputError for a tokenizer that would make libllama abort or read out of bounds. A model may have
// none.
void check_tokenizer(const Metadata& metadata, int vocabulary);

}  // namespace millrace::model
