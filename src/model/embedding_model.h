#pragma once

#include <optional>

#include "base/files.h"
#include "model/gguf.h"

namespace millrace::model {

enum class EmbeddingKind { kEmbedding, kReranking };

// The kind of embedding model in a GGUF, or empty for a language model. An embedding model's GGUF says how
// its outputs are pooled, or has an architecture that cannot generate. Throws InputError for a file that is
// no GGUF.
std::optional<EmbeddingKind> embedding_kind(const Metadata& metadata);
std::optional<EmbeddingKind> embedding_kind(const fs::path& gguf);

// How a model's makers treat its texts and its outputs.
struct PassageConventions {
  int dimensions = 0;                // How many values of a vector the makers use, unless more are asked for.
  bool keeps_length = false;         // If false, a vector is scaled to a length of 1.
  bool cuts_start = false;           // Whether a text that is too long loses its start, and not its end.
  bool gives_probabilities = false;  // Whether a reranker gives probabilities, and not logits.
};

// A model that turns a passage into a vector, or a pair of them into a score. One worker holds all of it.
struct EmbeddingModel {
  // Throws InputError unless llama.cpp can run it.
  explicit EmbeddingModel(const fs::path& gguf);

  InputFile file;  // The file is opened before anything is read, so that any later change is noticed.
  Metadata metadata;
  EmbeddingKind kind;
  int context = 0;  // The most tokens in a passage.
  int width = 0;    // The number of values that the model gives for each passage.
  PassageConventions habits;
  std::uint64_t memory_bytes = 0;  // The memory that the model needs, including room to compute.
};

}  // namespace millrace::model
