#include "server/open_model.h"

#include "base/error.h"
#include "import/import.h"

namespace millrace::server {
namespace {

wire::HubT hub_message(const import::HubModel& origin) {
  wire::HubT hub;
  hub.repository = origin.repository;
  hub.commit = origin.commit;
  for (const auto& [name, sha256] : origin.files)
    hub.files.push_back(std::make_unique<wire::HubFileT>(wire::HubFileT{.name = name, .sha256 = sha256}));
  return hub;
}

coordinator::Options options_for(const ModelSettings& settings, const model::Shape& shape) {
  coordinator::Options options = settings.cluster;
  if (options.context_tokens > shape.context && !options.context_is_flexible) {
    throw InputError("--context: {} is more than the {} tokens that {} supports", options.context_tokens,
                     shape.context, settings.name);
  }
  options.context_is_flexible |= options.context_tokens == 0;
  options.context_tokens =
      std::min(shape.context, options.context_tokens > 0 ? options.context_tokens : kMaxContextTokens);
  if (options.scheduling.max_drafts == 0) return options;
  if (shape.traits.has_mtp) options.scheduling.drafter = schedule::Drafter::kMtp;
  if (!settings.draft.empty()) options.scheduling.drafter = schedule::Drafter::kModel;
  return options;
}

}  // namespace

OpenedModel open_model(const ModelSettings& settings) {
  const std::optional<model::Quantization> quantization = model::optional_quantization(settings.quantize);
  const std::optional<import::RemoteModel> remote =
      settings.stays_on_hub ? import::find_remote(settings.source, quantization) : std::nullopt;
  const fs::path gguf = remote ? "" : import::prepare_model(settings.source, quantization);
  OpenedModel opened{settings};
  coordinator::Options options;
  if (!remote && model::embedding_kind(gguf)) {
    opened.embedding = std::make_shared<const model::EmbeddingModel>(gguf);
    opened.passages = std::make_shared<const text::PassageTokenizer>(*opened.embedding);
    opened.library = std::make_shared<const coordinator::Library>(opened.embedding);
    options = {.context_tokens = opened.embedding->context, .max_requests = settings.cluster.max_requests};
  } else {
    const model::ModelFile model = remote ? remote->file : model::ModelFile(gguf);
    opened.text = std::make_shared<const text::TextModel>(model, settings.chat_template);
    options = options_for(settings, model.shape());
    if (options.scheduling.drafter == schedule::Drafter::kModel)
      opened.draft = open_draft(settings, model, options.context_tokens);
    opened.library = std::make_shared<const coordinator::Library>(
        model, remote ? std::optional(hub_message(remote->origin)) : std::nullopt);
  }
  if (const std::optional<fs::path> changed = opened.library->changed_file())
    throw Error("{} changed while it was being read; try again once it is whole", changed->string());
  opened.spec = std::make_shared<const coordinator::ModelSpec>(opened.library->listing(), options);
  return opened;
}

}  // namespace millrace::server
