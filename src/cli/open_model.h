#pragma once

#include "cli/model_flags.h"
#include "coordinator/library.h"
#include "coordinator/model_spec.h"

namespace millrace::cli {

// A model that has been found, checked and hashed, and is ready to join a pool.
struct OpenedModel {
  ModelFlags flags;
  std::shared_ptr<const coordinator::ModelSpec> spec;
  std::shared_ptr<const coordinator::Library> library;
  // A language model has these two, of which the drafter may be null,
  std::shared_ptr<const text::TextModel> text;
  std::shared_ptr<coordinator::Drafter> drafter;
  // and an embedding or reranking model has these two.
  std::shared_ptr<const model::EmbeddingModel> embedding;
  std::shared_ptr<const text::PassageTokenizer> passages;
};

// Any thread may call this; it may download and convert. Throws InputError or Error.
OpenedModel open_model(const ModelFlags& flags);

}  // namespace millrace::cli
