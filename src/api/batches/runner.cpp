#include "api/batches/runner.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"

namespace millrace::api {
namespace {

constexpr int kMostOpenBatches = 16;
constexpr std::int64_t kLinesInCluster = 256;  // Of all batches together.
constexpr int kMostLineFailures = 3;           // While its model is being served.

}  // namespace

class BatchRunner::LineExchange final : public Exchange {
 public:
  explicit LineExchange(std::function<void(int, std::string)> on_end) : on_end_(std::move(on_end)) {}

  void respond(int status, std::string_view /*content_type*/, std::string_view body,
               std::string_view /*headers*/) override {
    on_gone_ = nullptr;
    if (const auto on_end = std::exchange(on_end_, {})) on_end(status, std::string(body));
  }
  void refuse(const Refusal& refusal) override {
    respond(refusal.status, kJson, dump_json({{"error", refusal.json()}}), {});
  }
  // No line may ask for a stream.
  void expect_stream() override {}
  void stream(std::string_view /*events*/) override {}
  void end_stream(std::string_view /*events*/) override {}
  void on_gone(std::function<void()> callback) override { on_gone_ = std::move(callback); }

  void abandon() {
    on_end_ = nullptr;
    if (const auto gone = std::exchange(on_gone_, {})) gone();
  }

 private:
  std::function<void(int, std::string)> on_end_;
  std::function<void()> on_gone_;
};

BatchRunner::BatchRunner(fs::path path, Transport& transport, Hooks hooks)
    : path_(std::move(path)), transport_(transport), hooks_(std::move(hooks)) {}

BatchStore& BatchRunner::store() { return store_ ? *store_ : store_.emplace(path_); }

void BatchRunner::answer_with(const std::shared_ptr<Exchange>& exchange, std::string_view content_type,
                              std::function<std::string(BatchStore&)> work) {
  thread_.post([this, exchange = std::weak_ptr(exchange), content_type, work = std::move(work)] {
    std::string body;
    std::optional<Refusal> refusal;
    try {
      body = work(store());
    } catch (const Refusal& thrown) {
      refusal = thrown;
    } catch (const std::exception& error) {
      refusal = Refusal(500, "storage_error", error.what());
    }
    transport_.defer([this, exchange, content_type, body = std::move(body), refusal] {
      if (const auto still = exchange.lock())
        refusal ? still->refuse(*refusal) : still->respond(200, content_type, body);
      refill();
    });
  });
}

void BatchRunner::tick() {
  if (wants_refill_) refill();
  for (auto& [id, window] : windows_) start_lines(window);
}

void BatchRunner::stop() {
  stopped_ = true;
  take({});
}

void BatchRunner::refill() {
  wants_refill_ = refilling_;
  if (std::exchange(refilling_, true)) return;
  std::map<std::string, std::pair<std::int64_t, std::int64_t>>
      held;  // The last line, and how many there are.
  for (const auto& [id, window] : windows_) held[id] = {window.last_line, std::ssize(window.lines)};
  thread_.post([this, held = std::move(held), answers = std::exchange(answers_, {})]() mutable {
    Windows fresh;
    std::string overview = "[]";
    std::string trouble;
    try {
      if (store_ || fs::exists(path_)) {
        store().answer(answers);
        answers.clear();
        const std::vector<BatchStore::Open> open = store().open_batches(kMostOpenBatches);
        for (const BatchStore::Open& batch : open) {
          const auto [last_line, count] = held[batch.id];
          Window& window = fresh[batch.id] = {batch};
          const std::int64_t room = std::max<std::int64_t>(0, kLinesInCluster / std::ssize(open) - count);
          for (BatchLine& line : store().unanswered(batch.id, last_line, room))
            window.lines[line.number].body = std::move(line.body);
        }
        overview = dump_json(store().overview());
      }
    } catch (const std::exception& error) {
      trouble = error.what();
    }
    transport_.defer([this, fresh = std::move(fresh), overview, trouble, answers = std::move(answers)] {
      refilling_ = false;
      if (trouble != std::exchange(trouble_, trouble) && !trouble.empty())
        log::warning("batches wait: {}", trouble);
      answers_.insert(answers_.end(), answers.begin(), answers.end());
      wants_refill_ |= !trouble.empty();
      if (!trouble.empty()) return;
      overview_ = overview;
      if (!stopped_) take(fresh);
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
    window.last_line = more.lines.rbegin()->first;
    window.lines.merge(more.lines);
    start_lines(window);
  }
}

void BatchRunner::start_lines(Window& window) {
  if (!hooks_.is_ready(window.batch.model)) return;
  for (auto& [number, line] : window.lines) {
    if (line.exchange) continue;
    line.exchange =
        std::make_shared<LineExchange>(std::bind_front(&BatchRunner::ended, this, window.batch.id, number));
    hooks_.run(window.batch, line.body, line.exchange);
  }
}

void BatchRunner::ended(const std::string& batch, std::int64_t line, int status, std::string body) {
  Window& window = windows_.at(batch);
  Running& running = window.lines.at(line);
  // The exchange is still in the call that ended it.
  transport_.defer([kept = std::exchange(running.exchange, {})] {});
  const bool may_pass = status == 404 || status == 429 || status >= 500;
  if (may_pass && (!hooks_.is_ready(window.batch.model) || ++running.failures < kMostLineFailures)) return;
  answers_.push_back({batch, line, status, std::move(body)});
  window.lines.erase(line);
  refill();
}

}  // namespace millrace::api
