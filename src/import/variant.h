#pragma once

#include <string>
#include <vector>

namespace millrace::import {

// The GGUF models among `files`; of one that is split, the first file. Files that are named as a model's
// companions count only if there is nothing else, so that opening one can say what it is.
std::vector<std::string> gguf_models(const std::vector<std::string>& files);

// The model among `files` whose name has the word `variant` ("Q4_K_M", in any letter case). Without a
// variant: the only model, or else the first of `preferred`, Q4_K_M and Q8_0 that there is. Throws
// InputError, naming `source` and listing the choices, if that leaves none.
std::string choose_gguf(const std::vector<std::string>& files, const std::string& variant,
                        const std::string& preferred, const std::string& source);

}  // namespace millrace::import
