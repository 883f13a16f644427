#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "import/download.h"
#include "import/http.h"

namespace millrace::import {

// [hf.co/]owner/repo[@revision][:variant]
struct HubName {
  std::string repository;
  std::string revision = "main";
  std::string variant;
};

std::optional<HubName> parse_hub_name(std::string_view text);

// The cache that Hugging Face's own libraries use.
fs::path hub_cache_directory();
fs::path repository_folder(const HubName& name);  // The repository's folder in Hugging Face's cache.

// Links `file` into `snapshot` if another commit has already brought content with that `hash` into the cache.
// Returns whether `snapshot` now has the file.
bool link_if_cached(const fs::path& snapshot, const std::string& file, const std::string& hash);

// One revision of a repository. Files are shared with Hugging Face's libraries through their cache. With
// HF_HUB_OFFLINE, or if the hub cannot be reached, the repository is what that cache holds of it.
class HubRepository {
 public:
  // Throws InputError if there is no such repository, or no access to it.
  explicit HubRepository(HubName name);

  [[nodiscard]] const HubName& name() const { return name_; }
  [[nodiscard]] const std::vector<std::string>& files() const { return files_; }
  [[nodiscard]] bool has(std::string_view file) const;
  // Where fetched files appear.
  [[nodiscard]] fs::path snapshot() const { return folder_ / "snapshots" / commit_; }

  // Whether fetching `file` would download nothing.
  [[nodiscard]] bool is_cached(const std::string& file) const;
  void fetch(const std::vector<std::string>& files) const;
  // Asks the hub about a file without downloading it.
  [[nodiscard]] RemoteFile locate(const std::string& file) const;

 private:
  std::string list_from_hub();  // Returns why the hub could not answer, or nothing.
  bool list_from_cache();
  void fetch_one(const std::string& file) const;
  void check_access(const HttpResponse& response, const std::string& what) const;

  HubName name_;
  std::string endpoint_;
  std::optional<std::string> token_;
  std::string token_trouble_;  // Why the hub refused a token, which is then no longer sent.
  fs::path folder_;
  std::string commit_;
  std::vector<std::string> files_;
  std::string offline_because_;
};

}  // namespace millrace::import
