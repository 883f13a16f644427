#pragma once

#include <functional>
#include <memory>

#include "api/metrics.h"
#include "coordinator/service.h"
#include "text/passage_tokenizer.h"
#include "text/text_model.h"

namespace millrace::api {

enum class ModelKind { kLanguage, kEmbedding, kReranking };
std::string_view name_of(ModelKind kind);

// What the operator allows an embedding or reranking model that it would otherwise refuse.
struct PassageSettings {
  bool truncates = false;         // Texts past the context are cut, though the request does not ask for that.
  bool takes_raw_tokens = false;  // Token ids need not have the model's own start and end tokens.

  bool operator==(const PassageSettings&) const = default;
};

// A request holds its model, which therefore serves on until the last has ended. Any thread may read what is
// const; the rest is for the io_context's.
struct Model {
  const std::string name;  // As the user typed it.
  const std::vector<std::string> aliases;
  const ModelKind kind;
  coordinator::ServedModel& served;

  coordinator::Service* const language = nullptr;
  const std::shared_ptr<const text::TextModel> text;

  coordinator::EmbeddingService* const embedding = nullptr;
  const std::shared_ptr<const text::PassageTokenizer> passages;
  const int width = 0;
  const model::PassageConventions habits;
  const PassageSettings passage_settings;

  // What is wrong with its file, if anything.
  const std::function<std::string()> file_trouble = [] { return std::string(); };
  // For /health. One that is added to a running server counts only once it has been ready.
  bool is_expected = true;
  Metrics metrics;

  [[nodiscard]] bool is_called(std::string_view other) const;
  [[nodiscard]] coordinator::Health health() const;
};

using ModelList = std::vector<std::shared_ptr<Model>>;

// The first of that name and kind; an empty name, and no kind, match any. Throws Refusal.
const std::shared_ptr<Model>& find_model(const ModelList& models, std::string_view name,
                                         std::optional<ModelKind> kind = {});

// The models of a server. Use it on the io_context's thread.
class Models {
 public:
  virtual ~Models() = default;

  [[nodiscard]] virtual const ModelList& list() const = 0;  // Never empty.
  // `settings` are those of a [[models]] table. `done` gets a cause if it failed. Downloads and conversions
  // come first, so that may take hours.
  virtual void add(const Json& settings, std::function<void(const std::string&)> done) = 0;
  virtual void remove(const Model& model) = 0;  // Throws Error if the change cannot be remembered.
  // Has the worker of that name hand over its work and exit. False if no such worker is present.
  virtual bool drain(const std::string& worker) = 0;
  // Has every worker empty its store of conversations.
  virtual void clear_conversations() = 0;
  [[nodiscard]] virtual std::string join_command() const = 0;
};

}  // namespace millrace::api
