#pragma once

#include <map>
#include <memory>
#include <string>

#include "api/options.h"

namespace millrace::api {

// What one key has used, in requests that ended in any way.
struct KeyUsage {
  std::int64_t requests = 0;
  std::int64_t prompt_tokens = 0;
  std::int64_t completion_tokens = 0;
  std::int64_t batch_tokens = 0;  // The tokens of both kinds that were batch work.

  KeyUsage& operator+=(const KeyUsage& more);
};
using UsageByKey = std::map<std::string, KeyUsage>;

// Each key's usage, kept in Options::usage over restarts. Servers that have the same file of keys share their
// totals. If the file cannot be written, the counts are kept in memory until it can. Use it on one thread.
class UsageStore {
 public:
  explicit UsageStore(const Options& options);
  UsageStore(const UsageStore&) = delete;
  UsageStore& operator=(const UsageStore&) = delete;
  ~UsageStore();  // Saves what is left.

  void add(const std::string& key, std::int64_t prompt_tokens, std::int64_t completion_tokens, bool is_batch);
  [[nodiscard]] const UsageByKey& totals() const { return totals_; }
  // Has another thread write what was added since the last time.
  void save_soon();

 private:
  class File;
  UsageByKey totals_;
  std::unique_ptr<File> file_;  // Null if nothing is kept.
};

}  // namespace millrace::api
