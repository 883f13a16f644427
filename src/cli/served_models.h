#pragma once

#include "api/models.h"
#include "coordinator/draft_model.h"
#include "coordinator/reception.h"

namespace millrace::cli {

// What the flags of `serve` say of one model.
struct ModelFlags {
  std::string name;
  std::string quantize;
  std::vector<std::string> aliases;
  std::string chat_template;
  api::PassageSettings passages;
  std::string draft;
  std::string draft_quantize;
  coordinator::DraftOptions drafting;
  coordinator::Options cluster;  // With a context of 0 for the model's own.
  bool stays_on_hub = false;     // If it is there, its workers fetch it themselves.

  // For another model of the same server. What suits only this one is left out.
  [[nodiscard]] ModelFlags for_other(std::string other) const;
};

inline constexpr int kMaxContextTokens = 1 << 24;

// A model that has been found, checked and hashed, and is ready to join a pool.
struct OpenedModel {
  ModelFlags flags;
  std::shared_ptr<const coordinator::Library> library;
  std::shared_ptr<const text::TextModel> text;
  std::shared_ptr<coordinator::Drafter> drafter;
  std::shared_ptr<const model::EmbeddingModel> embedding;
  std::shared_ptr<const text::PassageTokenizer> passages;
};

// On any thread; it may download and convert. Throws InputError or Error.
OpenedModel open_model(ModelFlags flags);

// Joins the API's models to the pool's. Use it on the loop's thread.
class ServedModels final : public api::Models {
 public:
  // `first` is what a model that is added later takes its flags from.
  ServedModels(wire::Loop& loop, coordinator::Reception& reception, ModelFlags first);
  ~ServedModels() override;

  api::Model& enlist(const OpenedModel& opened);

  [[nodiscard]] const api::ModelList& list() const override { return list_; }
  void add(const std::string& name, const std::string& quantize, api::PassageSettings passages,
           std::function<void(const std::string&)> done) override;
  void remove(const api::Model& model) override;
  [[nodiscard]] std::string join_command() const override;

 private:
  // A way to the loop for other threads, which may outlive it.
  struct Mailbox;

  coordinator::Reception& reception_;
  ModelFlags first_;
  api::ModelList list_;
  std::set<std::string> opening_;
  std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace millrace::cli
