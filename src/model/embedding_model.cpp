#include "model/embedding_model.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "llama/embedder.h"

namespace millrace::model {
namespace {

constexpr int kRankPooling = 4;  // llama_pooling_type
constexpr int kLongestPassage = 8192;

}  // namespace

std::optional<EmbeddingKind> embedding_kind(const Metadata& metadata) {
  const std::string architecture = metadata.text("general.architecture", "");
  // llama.cpp writes "unspecified" as the largest unsigned number.
  const float pooling = metadata.number(architecture + ".pooling_type", 0);
  if (pooling == kRankPooling) return EmbeddingKind::kReranking;
  if (pooling > 0 && pooling < kRankPooling) return EmbeddingKind::kEmbedding;
  // llama.cpp's converter gives a BERT a pooling type unless it has a classifier, so one without is a
  // reranker.
  return architecture.find("bert") != std::string::npos ? std::optional(EmbeddingKind::kReranking)
                                                        : std::nullopt;
}

std::optional<EmbeddingKind> embedding_kind(const fs::path& gguf) {
  return embedding_kind(read_gguf_header(InputFile(gguf)).metadata);
}

EmbeddingModel::EmbeddingModel(const fs::path& gguf) : file(gguf) {
  GgufHeader header = read_gguf_header(file);
  metadata = std::move(header.metadata);
  const std::optional<EmbeddingKind> found = embedding_kind(metadata);
  if (!found) throw InputError("{} is no embedding or reranking model", file.name());
  kind = *found;
  if (metadata.integer("split.count", 1) > 1)
    throw InputError("{}: an embedding model must be one file; join it with llama-gguf-split", file.name());
  const bool has_classifier = std::ranges::any_of(
      header.tensors, [](const Tensor& tensor) { return tensor.name.starts_with("cls."); });
  const std::string prefix = metadata.text("general.architecture") + ".";
  if (kind == EmbeddingKind::kReranking && !has_classifier)
    throw InputError("{} has neither a classifier nor the key {}pooling_type", file.name(), prefix);
  context = std::min(kLongestPassage, metadata.integer("millrace.embedding.context",
                                                       metadata.integer(prefix + "context_length")));
  if (context < 4) metadata.refuse(prefix + "context_length", "is too small");
  const int hidden = metadata.integer(prefix + "embedding_length");
  width = llama::examine_embedder(gguf, kind == EmbeddingKind::kReranking);
  habits = {.dimensions = std::clamp(metadata.integer("millrace.embedding.dimensions", width), 1, width),
            .keeps_length = metadata.flag("millrace.embedding.keeps_length", false),
            .cuts_start = metadata.flag("millrace.embedding.cuts_start", false),
            .gives_probabilities = prefix.starts_with("qwen3")};
  // Each token needs memory for attention's scores, some activations, and KV where the model has it.
  const std::uint64_t token_bytes =
      8ULL * context + 128ULL * hidden + 4ULL * hidden * metadata.integer(prefix + "block_count");
  memory_bytes = file.size() + context * token_bytes;
}

}  // namespace millrace::model
