#include "server/served_models.h"

#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace millrace::server {
namespace {

// The longest that the client who added a model waits for workers to measure it and the planner to place it.
constexpr double kLongestVerdictS = 60;

}  // namespace

void require_distinct_names(const std::vector<ModelSettings>& models) {
  std::map<std::string, const ModelSettings*> owners;
  for (const ModelSettings& model : models) {
    std::vector<std::string> names = model.aliases;
    names.push_back(model.name);
    for (const std::string& name : names) {
      if (owners.try_emplace(name, &model).first->second != &model)
        throw InputError("'{}' is named twice", printable(name));
    }
  }
}

struct ServedModels::Mailbox {
  std::mutex mutex;
  wire::Loop* loop;

  void post(wire::Task task) {
    const std::lock_guard lock(mutex);
    if (loop != nullptr) loop->post(std::move(task));
  }
};

ServedModels::ServedModels(wire::Loop& loop, coordinator::ClusterPort& port,
                           wire::LocalWorkers& local_workers, Configuration configuration)
    : port_(port),
      local_workers_(local_workers),
      configuration_(std::move(configuration)),
      timer_(loop),
      mailbox_(std::make_shared<Mailbox>()) {
  mailbox_->loop = &loop;
}

ServedModels::~ServedModels() {
  const std::lock_guard lock(mailbox_->mutex);
  mailbox_->loop = nullptr;
}

api::Model& ServedModels::enlist(const OpenedModel& opened) {
  coordinator::Pool& pool = port_.pool();
  port_.offer(opened.library);
  coordinator::ManagedModel* managed = nullptr;
  if (opened.embedding) {
    managed = &pool.add_embedding_model(opened.spec);
  } else {
    managed = &pool.add_language_model(opened.spec, opened.draft ? opened.draft->spec : nullptr);
  }
  std::vector<std::string> drafter;
  if (opened.draft) {
    port_.offer(opened.draft->library);
    drafter = opened.draft->worker_arguments;
    drafter.push_back("--join=" + port_.local_address().text());
    local_workers_.add(drafter);
  }
  // The last request to let go of the model may do so on any thread.
  const auto retire = [this, drafter, mailbox = mailbox_](const coordinator::ManagedModel* model) {
    mailbox->post([this, drafter, model] {
      port_.pool().remove(*model);
      if (!drafter.empty()) local_workers_.remove(drafter);
    });
  };
  return publish(served_[opened.settings.name] = {opened, {managed, retire}});
}

// Makes the API's model, in the place of any that has the same name.
api::Model& ServedModels::publish(const Served& served) {
  const OpenedModel& opened = served.opened;
  const model::EmbeddingModel* embedding = opened.embedding.get();
  api::ModelKind kind = api::ModelKind::kLanguage;
  if (embedding != nullptr)
    kind = embedding->kind == model::EmbeddingKind::kReranking ? api::ModelKind::kReranking
                                                               : api::ModelKind::kEmbedding;
  // The API's model owns this function, and so keeps the library and the pool's model alive.
  const auto file_trouble = [library = opened.library, owned = served.managed] {
    const std::optional<fs::path> changed = library->changed_file();
    return changed ? std::format("the model's file {} has changed; start the server again", changed->string())
                   : "";
  };
  const auto model = std::make_shared<api::Model>(
      api::Model{.name = opened.settings.name,
                 .aliases = opened.settings.aliases,
                 .kind = kind,
                 .served = *served.managed,
                 .language = dynamic_cast<coordinator::Service*>(served.managed.get()),
                 .text = opened.text,
                 .embedding = dynamic_cast<coordinator::EmbeddingService*>(served.managed.get()),
                 .passages = opened.passages,
                 .width = embedding != nullptr ? embedding->width : 0,
                 .habits = embedding != nullptr ? embedding->habits : model::PassageConventions{},
                 .passage_settings = opened.settings.passages,
                 .file_trouble = file_trouble});
  const auto earlier = std::ranges::find(list_, model->name, &api::Model::name);
  if (earlier == list_.end()) return *list_.emplace_back(model);
  model->metrics = (*earlier)->metrics;
  *earlier = model;
  return *model;
}

void ServedModels::open(const ModelSettings& settings,
                        std::function<void(const OpenedModel*, const std::string&)> then) {
  opening_[settings.name] = settings;
  // The thread is detached, so that a download cannot keep the server from stopping.
  std::thread([this, mailbox = mailbox_, settings, then = std::move(then)]() mutable {
    std::optional<OpenedModel> opened;
    std::string failure;
    try {
      opened = open_model(settings);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    mailbox->post([this, settings, opened, failure, then = std::move(then)] {
      if (!opening_.contains(settings.name) || opening_.at(settings.name) != settings)
        return then(nullptr, "the settings were read again meanwhile");
      opening_.erase(settings.name);
      then(opened ? &*opened : nullptr, failure);
    });
  }).detach();
}

void ServedModels::add(const Json& request, std::function<void(const std::string&)> done) {
  std::vector<ModelSettings> all;
  all.reserve(served_.size() + opening_.size() + 1);
  for (const auto& [name, served] : served_) all.push_back(served.opened.settings);
  for (const auto& [name, settings] : opening_) {
    if (!served_.contains(name)) all.push_back(settings);
  }
  try {
    all.push_back(configuration_.read(request));
    if (served_.contains(all.back().name) || opening_.contains(all.back().name))
      throw InputError("'{}' has been added already.", all.back().name);
    require_distinct_names(all);
  } catch (const InputError& error) {
    return done(error.what());
  }
  open(all.back(),
       [this, request, done = std::move(done)](const OpenedModel* opened, const std::string& failure) {
         if (opened == nullptr) return done(failure);
         enlist(*opened).is_expected = false;
         additions_.push_back({opened->settings.name, request, done});
         watch_additions();
       });
}

// Tells the client whether the added model fits. Returns false, and does nothing, while that is not yet
// known.
bool ServedModels::conclude(const Addition& addition) {
  if (!served_.contains(addition.name)) {
    addition.done("the model was removed meanwhile");
    return true;
  }
  const coordinator::Health health = served_.at(addition.name).managed->health();
  const bool is_being_measured =
      health.state == coordinator::ModelState::kWaiting && !port_.pool().cluster().workers.empty();
  if (is_being_measured && addition.waited_s < kLongestVerdictS) return false;
  try {
    if (health.is_too_large) throw Error("{}", health.detail);
    configuration_.remember(addition.request);
    log::info("added {}", addition.name);
    addition.done({});
  } catch (const Error& error) {
    unwanted_.insert(addition.name);
    drop_unwanted();
    addition.done(error.what());
  }
  return true;
}

void ServedModels::watch_additions() {
  std::erase_if(additions_, [&](const Addition& addition) { return conclude(addition); });
  for (Addition& addition : additions_) addition.waited_s += wire::kTickS;
  if (!additions_.empty()) timer_.after(wire::kTickS, [this] { watch_additions(); });
}

void ServedModels::remove(const api::Model& model) {
  configuration_.forget(model.name);
  drop(std::string(model.name));
}

void ServedModels::drop(const std::string& name) {
  log::info("removing {} once its open replies have ended", name);
  served_.erase(name);
  std::erase_if(list_, [&](const auto& listed) { return listed->name == name; });
}

void ServedModels::drop_unwanted() {
  while (!unwanted_.empty() && list_.size() > 1) drop(unwanted_.extract(unwanted_.begin()).value());
}

void ServedModels::reload(const std::vector<ModelSettings>& models) {
  const auto is_listed = [&](const std::string& name) {
    return std::ranges::count(models, name, &ModelSettings::name) > 0;
  };
  unwanted_.clear();
  for (const auto& [name, served] : served_) {
    if (!is_listed(name)) unwanted_.insert(name);
  }
  const std::map<std::string, ModelSettings> were_opening = std::exchange(opening_, {});
  for (const ModelSettings& settings : models) {
    if (served_.contains(settings.name)) {
      // A change of aliases alone does not need the model to be loaded again.
      Served& served = served_.at(settings.name);
      if (std::exchange(served.opened.settings.aliases, settings.aliases) != settings.aliases)
        publish(served);
      if (served.opened.settings == settings) continue;
    }
    if (were_opening.contains(settings.name) && were_opening.at(settings.name) == settings) {
      opening_[settings.name] = settings;
      continue;
    }
    open(settings, [this, name = settings.name](const OpenedModel* opened, const std::string& failure) {
      if (opened == nullptr) return log::error("{} was not loaded anew: {}", name, failure);
      enlist(*opened).is_expected = false;
      log::info("added {}", name);
      drop_unwanted();
    });
  }
  drop_unwanted();
}

std::string ServedModels::join_command() const {
  return "millrace worker --join " + port_.public_address().text();
}

}  // namespace millrace::server
