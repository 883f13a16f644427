#include "api/batches/runner.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"

namespace millrace::api {
namespace {

constexpr std::int64_t kMostRunningBatches = 16;
constexpr std::int64_t kLinesInCluster = 256;  // Of all batches together.
constexpr int kMostLineFailures = 3;           // While its model is being served.

}  // namespace

class BatchRunner::LineExchange final : public Exchange {
 public:
  using OnEnd = std::function<void(int status, std::string body, bool is_cut_short)>;

  explicit LineExchange(OnEnd on_end) : on_end_(std::move(on_end)) {}

  void respond(int status, std::string_view /*content_type*/, std::string_view body,
               std::string_view /*headers*/) override {
    end(status, std::string(body), false);
  }
  void refuse(const Refusal& refusal) override {
    end(refusal.status, dump_json({{"error", refusal.json()}}), refusal.code == kContextReduced);
  }
  // No line may ask for a stream or a file.
  void expect_stream(std::function<void()> /*on_silence*/) override {}
  void stream(std::string_view /*events*/) override {}
  void end_stream(std::string_view /*events*/) override {}
  void download(std::int64_t /*bytes*/, std::function<void(TakePiece)> /*read_on*/) override {}
  void on_gone(std::function<void()> callback) override { on_gone_ = std::move(callback); }

  void abandon() {
    on_end_ = nullptr;
    if (const auto gone = std::exchange(on_gone_, {})) gone();
  }

 private:
  void end(int status, std::string body, bool is_cut_short) {
    on_gone_ = nullptr;
    if (const auto on_end = std::exchange(on_end_, {})) on_end(status, std::move(body), is_cut_short);
  }

  OnEnd on_end_;
  std::function<void()> on_gone_;
};

// One trip to the store's thread and back.
struct BatchRunner::Refill {
  struct Held {
    std::int64_t last_line = 0;
    std::int64_t lines = 0;
  };

  std::shared_ptr<const Gate> gate;
  Obstacles obstacles;
  std::map<std::string, Held> held;
  // Whatever is still in these two afterwards could not be stored.
  std::vector<BatchStore::Answer> answers;
  std::vector<std::string> removed_models;

  Windows fresh;
  std::string overview = "[]";
  std::string trouble;
};

std::string BatchRunner::Obstacles::of(const std::string& batch, const std::string& model) const {
  if (!storage.empty()) return storage;
  if (!by_model.contains(model))
    return std::format("the model '{}' is not served; add it again, or cancel the batch", model);
  if (by_model.at(model).empty() && short_of_context.contains(batch))
    return "some lines need more context than the cluster has memory for just now";
  return by_model.at(model);
}

BatchRunner::BatchRunner(const Options& options, Transport& transport, const Models& models,
                         const std::shared_ptr<const Gate>& gate, RunLine run_line)
    : path_(options.batches),
      server_(std::format("{} {} {}", host_name(), options.host, transport.port())),
      transport_(transport),
      models_(models),
      gate_(gate),
      run_line_(std::move(run_line)) {}

BatchStore& BatchRunner::store() { return store_ ? *store_ : store_.emplace(path_, server_); }

void BatchRunner::use_store(const std::shared_ptr<Exchange>& exchange,
                            std::function<Conclusion(BatchStore&)> work) {
  thread_.post([this, exchange = std::weak_ptr(exchange), work = std::move(work)] {
    const auto refusing = [](const Refusal& refusal) {
      return [refusal](Exchange& to) { to.refuse(refusal); };
    };
    Conclusion conclusion;
    try {
      conclusion = work(store());
    } catch (const Refusal& refusal) {
      conclusion = refusing(refusal);
    } catch (const std::exception& error) {
      conclusion = refusing(Refusal(500, "storage_error", error.what()));
    }
    transport_.defer([exchange, conclusion = std::move(conclusion)] {
      if (const auto still = exchange.lock()) conclusion(*still);
    });
  });
}

BatchRunner::Obstacles BatchRunner::obstacles() const {
  Obstacles obstacles;
  obstacles.storage = trouble_;
  for (const std::shared_ptr<Model>& model : models_.list()) {
    const coordinator::Health health = model->served.health();
    const std::string obstacle = health.takes_requests() ? "" : "the model is not ready: " + health.detail;
    obstacles.by_model[model->name] = obstacle;
    for (const std::string& alias : model->aliases) obstacles.by_model[alias] = obstacle;
  }
  for (const auto& [id, window] : windows_) {
    if (std::ranges::any_of(window.lines, [](const auto& line) { return line.second.needs_usual_context; }))
      obstacles.short_of_context.insert(id);
  }
  return obstacles;
}

void BatchRunner::tick() {
  refill();
  for (auto& [id, window] : windows_) start_lines(window);
}

void BatchRunner::model_removed(const std::string& model) {
  removed_models_.push_back(model);
  refill();
}

void BatchRunner::stop() {
  stopped_ = true;
  take({});
}

void BatchRunner::exchange_with_store(Refill& refill) {
  if (!store_ && !fs::exists(path_)) return refill.removed_models.clear();
  store().answer(refill.answers);
  refill.answers.clear();
  for (; !refill.removed_models.empty(); refill.removed_models.pop_back())
    store().fail_batches_of(refill.removed_models.back(), *refill.gate);
  store().tidy();

  // A batch keeps its lines while its model is replanned, but one that cannot go on takes no other's place.
  std::int64_t running = 0;
  const auto wants = [&](const BatchStore::Open& batch) {
    const bool can_run = refill.obstacles.of(batch.id, batch.model).empty();
    if (can_run) {
      if (running == kMostRunningBatches) return false;
      ++running;
      return true;
    }
    return refill.held.contains(batch.id) && refill.obstacles.by_model.contains(batch.model);
  };
  for (const BatchStore::Open& batch : store().claim_batches(*refill.gate, wants)) {
    const auto [last_line, lines] = refill.held[batch.id];
    Window& window = refill.fresh[batch.id] = {batch};
    const std::int64_t room =
        std::max<std::int64_t>(0, kLinesInCluster / std::max<std::int64_t>(1, running) - lines);
    for (BatchLine& line : store().unanswered(batch.id, last_line, room))
      window.lines[line.number].body = std::move(line.body);
  }
  refill.overview = dump_json(store().overview(*refill.gate));
}

void BatchRunner::refill() {
  wants_refill_ = refilling_;
  if (std::exchange(refilling_, true)) return;
  const auto trip = std::make_shared<Refill>(gate_, obstacles());
  trip->obstacles.storage.clear();
  trip->answers.swap(answers_);
  trip->removed_models.swap(removed_models_);
  for (const auto& [id, window] : windows_) trip->held[id] = {window.last_line, std::ssize(window.lines)};
  thread_.post([this, trip] {
    try {
      exchange_with_store(*trip);
    } catch (const std::exception& error) {
      trip->trouble = error.what();
    }
    transport_.defer([this, trip] {
      refilling_ = false;
      if (trip->trouble != trouble_ && !trip->trouble.empty())
        log::warning("batches wait: {}", trip->trouble);
      trouble_ = trip->trouble;
      std::ranges::move(trip->answers, std::back_inserter(answers_));
      std::ranges::move(trip->removed_models, std::back_inserter(removed_models_));
      if (!trouble_.empty()) return;
      overview_ = trip->overview;
      if (!stopped_) take(std::move(trip->fresh));
      if (wants_refill_) refill();
    });
  });
}

// `fresh` has every batch that is to go on, with its further lines.
void BatchRunner::take(Windows fresh) {
  std::erase_if(windows_, [&](auto& entry) {
    if (fresh.contains(entry.first)) return false;
    for (const auto& [number, line] : entry.second.lines) {
      if (line.exchange) line.exchange->abandon();
    }
    return true;
  });
  for (auto& [id, more] : fresh) {
    Window& window = windows_.try_emplace(id, Window{more.batch}).first->second;
    if (more.lines.empty()) continue;
    wants_refill_ = true;  // The store gives long lines a few at a time.
    window.last_line = more.lines.rbegin()->first;
    window.lines.merge(more.lines);
    start_lines(window);
  }
}

const Model* BatchRunner::ready_model(const std::string& name) const {
  for (const std::shared_ptr<Model>& model : models_.list()) {
    if (model->is_called(name) && model->served.health().takes_requests()) return model.get();
  }
  return nullptr;
}

void BatchRunner::start_lines(Window& window) {
  const Model* model = ready_model(window.batch.model);
  if (model == nullptr) return;
  const bool has_usual_context = !model->served.health().is_reduced;
  for (auto& [number, line] : window.lines) {
    line.needs_usual_context &= !has_usual_context;
    if (line.exchange || line.needs_usual_context) continue;
    line.exchange =
        std::make_shared<LineExchange>(std::bind_front(&BatchRunner::ended, this, window.batch.id, number));
    run_line_(window.batch, line.body, line.exchange);
  }
}

void BatchRunner::ended(const std::string& batch, std::int64_t line, int status, std::string body,
                        bool is_cut_short) {
  Window& window = windows_.at(batch);
  Running& running = window.lines.at(line);
  // The exchange is still in the call that ended it.
  transport_.defer([kept = std::exchange(running.exchange, {})] {});
  running.needs_usual_context = is_cut_short;
  const bool may_pass = status == 404 || status == 429 || status >= 500;
  const bool is_outage = is_cut_short || ready_model(window.batch.model) == nullptr;
  if (may_pass && (is_outage || ++running.failures < kMostLineFailures)) return;
  answers_.push_back({batch, line, status, std::move(body)});
  window.lines.erase(line);
  refill();
}

}  // namespace millrace::api
