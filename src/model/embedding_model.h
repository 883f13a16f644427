#pragma once

#include <optional>

#include "base/files.h"
#include "model/gguf.h"

namespace millrace::model {

enum class EmbeddingKind { kEmbedding, kReranking };

// Empty for a language model. A GGUF says how its outputs are pooled, or else is of an architecture that
// cannot generate. Throws InputError for a file that is no GGUF.
std::optional<EmbeddingKind> embedding_kind(const Metadata& metadata);
std::optional<EmbeddingKind> embedding_kind(const fs::path& gguf);

// How a model's makers treat its texts and its outputs.
struct PassageHabits {
  int dimensions = 0;                // How many values of a vector they use, unless more are asked for.
  bool keeps_length = false;         // Otherwise a vector is scaled to a length of 1.
  bool cuts_start = false;           // Otherwise a text that is too long loses its end.
  bool gives_probabilities = false;  // Otherwise a reranker gives logits.
};

// A model that turns a passage into a vector, or a pair of them into a score. One worker holds all of it.
struct EmbeddingModel {
  // Throws InputError unless llama.cpp can run it.
  explicit EmbeddingModel(const fs::path& gguf);

  InputFile file;  // As it was before anything was read of it.
  Metadata metadata;
  EmbeddingKind kind;
  int context = 0;  // The most tokens in a passage.
  int width = 0;    // Of what it gives for each.
  PassageHabits habits;
  std::uint64_t memory_bytes = 0;  // With room to compute.
};

}  // namespace millrace::model
