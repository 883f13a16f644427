#include "api/usage.h"

#include <mutex>
#include <optional>
#include <utility>

#include "base/log.h"
#include "database/database.h"
#include "wire/loop.h"

namespace millrace::api {

KeyUsage& KeyUsage::operator+=(const KeyUsage& more) {
  requests += more.requests;
  prompt_tokens += more.prompt_tokens;
  completion_tokens += more.completion_tokens;
  batch_tokens += more.batch_tokens;
  return *this;
}

class UsageStore::File {
 public:
  File(fs::path path, std::string keys_file) : path_(std::move(path)), keys_file_(std::move(keys_file)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    thread_.reset();
    save();
  }

  UsageByKey read() try {
    UsageByKey totals;
    if (!fs::exists(path_)) return totals;
    for (database::Statement row(database(),
                                 "SELECT name, requests, prompt_tokens, completion_tokens, batch_tokens FROM "
                                 "usage WHERE keys_file = ?",
                                 keys_file_);
         row.next();)
      totals[std::string(row.bytes(0))] = {row.integer(1), row.integer(2), row.integer(3), row.integer(4)};
    return totals;
  } catch (const std::exception& error) {
    log::warning("earlier usage is left out: {}", error.what());
    return {};
  }

  void add(const std::string& key, const KeyUsage& used) {
    const std::lock_guard lock(mutex_);
    unsaved_[key] += used;
  }

  void save_soon() {
    const std::lock_guard lock(mutex_);
    if (!unsaved_.empty() && !std::exchange(is_queued_, true)) thread_->post([this] { save(); });
  }

 private:
  const database::Database& database() {
    static const std::vector<std::string> kSteps = {
        "CREATE TABLE usage (keys_file, name, requests, prompt_tokens, completion_tokens, batch_tokens, "
        "PRIMARY KEY (keys_file, name));"};
    if (!database_) {
      fs::create_directories(path_.parent_path());
      database_.emplace(path_, kSteps, "PRAGMA synchronous = NORMAL;");
      fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
    }
    return *database_;
  }

  void save() {
    std::unique_lock lock(mutex_);
    is_queued_ = false;
    const UsageByKey taken = std::exchange(unsaved_, {});
    lock.unlock();
    try {
      if (!taken.empty()) database().transact([&] { write(taken); });
    } catch (const std::exception& error) {
      if (std::exchange(last_error_, error.what()) != error.what())
        log::warning("usage is not being saved: {}", error.what());
      for (const auto& [key, used] : taken) add(key, used);
    }
  }

  void write(const UsageByKey& usage) {
    for (const auto& [key, used] : usage) {
      database().run(
          "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET requests = requests + "
          "?3, "
          "prompt_tokens = prompt_tokens + ?4, completion_tokens = completion_tokens + ?5, batch_tokens = "
          "batch_tokens + ?6",
          keys_file_, key, used.requests, used.prompt_tokens, used.completion_tokens, used.batch_tokens);
    }
  }

  const fs::path path_;
  const std::string keys_file_;
  std::optional<database::Database> database_;
  std::string last_error_;
  std::mutex mutex_;  // Guards `unsaved_` and `is_queued_`.
  UsageByKey unsaved_;
  bool is_queued_ = false;
  std::optional<wire::Background> thread_{std::in_place};
};

UsageStore::UsageStore(const Options& options) {
  if (options.usage.empty()) return;
  file_ = std::make_unique<File>(
      options.usage,
      options.api_keys.empty() ? "" : fs::absolute(options.api_keys).lexically_normal().string());
  totals_ = file_->read();
}

UsageStore::~UsageStore() = default;

void UsageStore::add(const std::string& key, std::int64_t prompt_tokens, std::int64_t completion_tokens,
                     bool is_batch) {
  const KeyUsage used{1, prompt_tokens, completion_tokens, is_batch ? prompt_tokens + completion_tokens : 0};
  totals_[key] += used;
  if (file_) file_->add(key, used);
}

void UsageStore::save_soon() {
  if (file_) file_->save_soon();
}

}  // namespace millrace::api
