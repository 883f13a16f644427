#pragma once

#include "api/reply.h"

// OpenAI's /v1/embeddings, and /v1/rerank as vLLM, Jina and Cohere have it.
namespace millrace::api {

struct EmbeddingRequest {
  std::vector<Passage> passages;
  std::int64_t tokens = 0;
  int priority = 0;
  std::function<std::string(const std::vector<float>& values)> write;  // Any thread may call it.
};

// Any thread may call these. They throw Refusal. `name` is what the reply calls the model.
EmbeddingRequest read_embeddings(const Field& body, const Model& model, const std::string& name, int context);
EmbeddingRequest read_rerank(const Field& body, const Model& model, const std::string& name, int context);

void start_embedding(const Backend& backend, const Call& call, EmbeddingRequest request);

}  // namespace millrace::api
