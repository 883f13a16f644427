#pragma once

#include <string>
#include <vector>

#include "model/config.h"

// What a folder of sentence-transformers adds to its encoder: its modules and their settings.
namespace millrace::import {

struct SentenceModules {
  enum class Pooling { kMean = 1, kFirst, kLast, kRank };  // As llama_pooling_type.

  Pooling pooling = Pooling::kMean;
  std::optional<int> longest_passage;  // In tokens.
  std::optional<int> dimensions;       // Only so many values of each vector are given.
  bool lowers_case = false;            // Whether text is put in lower case, whatever the tokenizer does.
  bool keeps_length = false;           // The length of a vector has a meaning, so it is not scaled to 1.
  std::string prompt;                  // Text that goes before every passage.
};

// The files that read_sentence_modules() reads where they exist. The list grows once modules.json is there.
std::vector<std::string> sentence_module_files(const fs::path& folder);

// `encoder` is the folder's config.json. Throws InputError, naming it, for any module or setting that would
// give other vectors in sentence-transformers.
SentenceModules read_sentence_modules(const fs::path& folder, const model::Config& encoder);

}  // namespace millrace::import
