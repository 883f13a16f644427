#pragma once

#include "server/drafting.h"

namespace millrace::server {

// A model that has been found, checked and hashed, and is ready to join a pool.
struct OpenedModel {
  ModelSettings settings;
  std::shared_ptr<const coordinator::ModelSpec> spec;
  std::shared_ptr<const coordinator::Library> library;
  // These two are for a language model. `draft` is empty if it has no draft model.
  std::shared_ptr<const text::TextModel> text;
  std::optional<OpenedDraft> draft;
  // These two are for an embedding or reranking model.
  std::shared_ptr<const model::EmbeddingModel> embedding;
  std::shared_ptr<const text::PassageTokenizer> passages;
};

// Any thread may call this; it may download and convert. Throws InputError or Error.
OpenedModel open_model(const ModelSettings& settings);

}  // namespace millrace::server
