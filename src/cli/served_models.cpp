#include "cli/served_models.h"

#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "import/import.h"

namespace millrace::cli {
namespace {

wire::HubT hub_message(const import::HubModel& origin) {
  wire::HubT hub;
  hub.repository = origin.repository;
  hub.commit = origin.commit;
  for (const auto& [name, sha256] : origin.files)
    hub.files.push_back(std::make_unique<wire::HubFileT>(wire::HubFileT{.name = name, .sha256 = sha256}));
  return hub;
}

void fit_options(ModelFlags& flags, const model::Shape& shape) {
  coordinator::Options& options = flags.cluster;
  if (options.context_tokens > shape.context && !options.context_may_shrink) {
    throw InputError("--context: {} is more than the {} tokens that {} supports", options.context_tokens,
                     shape.context, flags.name);
  }
  options.context_may_shrink |= options.context_tokens == 0;
  options.context_tokens =
      std::min(shape.context, options.context_tokens > 0 ? options.context_tokens : kMaxContextTokens);
  if (options.scheduling.max_drafts == 0) return;
  options.scheduling.drafter = !flags.draft.empty()    ? schedule::Drafter::kModel
                               : shape.anatomy.has_mtp ? schedule::Drafter::kMtp
                                                       : schedule::Drafter::kNone;
}

}  // namespace

ModelFlags ModelFlags::for_other(std::string other) const {
  ModelFlags flags{.name = std::move(other),
                   .quantize = quantize,
                   .passages = passages,
                   .cluster = cluster,
                   .stays_on_hub = stays_on_hub};
  flags.cluster.forced_plan.clear();
  flags.cluster.context_may_shrink = true;
  return flags;
}

OpenedModel open_model(ModelFlags flags) {
  const std::optional<model::Quantization> quantization = model::optional_quantization(flags.quantize);
  const std::optional<import::RemoteModel> remote =
      flags.stays_on_hub ? import::find_remote(flags.name, quantization) : std::nullopt;
  const fs::path gguf = remote ? "" : import::prepare_model(flags.name, quantization);
  OpenedModel opened;
  if (!remote && model::embedding_kind(gguf)) {
    opened.embedding = std::make_shared<const model::EmbeddingModel>(gguf);
    opened.passages = std::make_shared<const text::PassageTokenizer>(*opened.embedding);
    opened.library = std::make_shared<const coordinator::Library>(opened.embedding);
  } else {
    const model::ModelFile model = remote ? remote->file : model::ModelFile(gguf);
    opened.text = std::make_shared<const text::TextModel>(model, flags.chat_template);
    fit_options(flags, model.shape());
    if (flags.cluster.scheduling.drafter == schedule::Drafter::kModel) {
      const model::ModelFile draft(
          import::prepare_model(flags.draft, model::optional_quantization(flags.draft_quantize)));
      opened.drafter =
          coordinator::load_draft_model(draft, model, flags.cluster.context_tokens, flags.drafting);
    }
    opened.library = std::make_shared<const coordinator::Library>(
        model, remote ? std::optional(hub_message(remote->origin)) : std::nullopt);
  }
  if (const std::optional<fs::path> changed = opened.library->changed_file())
    throw Error("{} changed while it was being read; try again once it is whole", changed->string());
  opened.flags = std::move(flags);
  return opened;
}

struct ServedModels::Mailbox {
  std::mutex mutex;
  wire::Loop* loop;

  void post(wire::Task task) {
    const std::lock_guard lock(mutex);
    if (loop != nullptr) loop->post(std::move(task));
  }
};

ServedModels::ServedModels(wire::Loop& loop, coordinator::Reception& reception, ModelFlags first)
    : reception_(reception), first_(std::move(first)), mailbox_(std::make_shared<Mailbox>()) {
  mailbox_->loop = &loop;
}

ServedModels::~ServedModels() {
  const std::lock_guard lock(mailbox_->mutex);
  mailbox_->loop = nullptr;
}

api::Model& ServedModels::enlist(const OpenedModel& opened) {
  const ModelFlags& flags = opened.flags;
  coordinator::Pool& pool = reception_.pool();
  const std::shared_ptr<const coordinator::Library> library = opened.library;
  reception_.offer(library);
  const auto file_trouble = [library] {
    const std::optional<fs::path> changed = library->changed_file();
    return changed ? std::format("the model's file {} has changed; start the server again", changed->string())
                   : "";
  };
  // The last request to let go of it may do so on any thread.
  const auto retire = [&pool, mailbox = mailbox_](api::Model* model) {
    mailbox->post([&pool, &served = model->served] { pool.remove(served); });
    delete model;
  };
  if (const model::EmbeddingModel* embedding = opened.embedding.get()) {
    const std::string architecture = embedding->metadata.text("general.architecture");
    coordinator::EmbeddingHost& host =
        pool.add(flags.name, library->listing(),
                 {embedding->metadata.integer(architecture + ".block_count"), embedding->context,
                  embedding->width, embedding->memory_bytes, flags.cluster.max_requests});
    return *list_.emplace_back(new api::Model{.name = flags.name,
                                              .aliases = flags.aliases,
                                              .kind = embedding->kind == model::EmbeddingKind::kReranking
                                                          ? api::ModelKind::kReranking
                                                          : api::ModelKind::kEmbedding,
                                              .served = host,
                                              .embedding = &host,
                                              .passages = opened.passages,
                                              .width = embedding->width,
                                              .habits = embedding->habits,
                                              .passage_settings = flags.passages,
                                              .file_trouble = file_trouble},
                               retire);
  }
  coordinator::LanguageHost& host = pool.add(flags.name, library->listing(), flags.cluster, opened.drafter);
  return *list_.emplace_back(new api::Model{.name = flags.name,
                                            .aliases = flags.aliases,
                                            .kind = api::ModelKind::kLanguage,
                                            .served = host,
                                            .language = &host,
                                            .text = opened.text,
                                            .file_trouble = file_trouble},
                             retire);
}

void ServedModels::add(const std::string& name, const std::string& quantize, api::PassageSettings passages,
                       std::function<void(const std::string&)> done) {
  if (std::ranges::any_of(list_, [&](const auto& model) { return model->is_called(name); }) ||
      !opening_.insert(name).second)
    return done(std::format("'{}' has been added already.", name));
  ModelFlags flags = first_.for_other(name);
  flags.quantize = quantize;
  flags.passages.truncates |= passages.truncates;
  flags.passages.takes_raw_tokens |= passages.takes_raw_tokens;
  flags.cluster.wait_for = 1;
  // Nothing waits for this thread, or a download would keep the server from stopping.
  std::thread([this, mailbox = mailbox_, flags = std::move(flags), done = std::move(done)]() mutable {
    std::optional<OpenedModel> opened;
    std::string failure;
    try {
      opened = open_model(flags);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    mailbox->post([this, name = flags.name, opened, failure, done = std::move(done)] {
      opening_.erase(name);
      if (opened) {
        enlist(*opened).is_expected = false;
        log::info("added {}", name);
      }
      done(failure);
    });
  }).detach();
}

void ServedModels::remove(const api::Model& model) {
  log::info("removing {} once its open replies have ended", model.name);
  std::erase_if(list_, [&](const auto& listed) { return listed.get() == &model; });
}

std::string ServedModels::join_command() const {
  return "millrace worker --join " + reception_.public_address().text();
}

}  // namespace millrace::cli
