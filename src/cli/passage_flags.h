#pragma once

#include "api/models.h"
#include "cli/program.h"

namespace millrace::cli {

// The flags of `serve` and `models add` for embedding and reranking models.
inline void add_passage_flags(CLI::App& command, api::PassageSettings& settings) {
  command.add_flag("--truncate-embeddings", settings.truncates,
                   "Cut a text that is too long to embed or rerank, instead of refusing it");
  command.add_flag("--allow-raw-token-ids", settings.takes_raw_tokens,
                   "Embed token ids that lack the model's own start or end token");
}

}  // namespace millrace::cli
