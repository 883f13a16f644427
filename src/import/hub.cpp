#include "import/hub.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "import/cache.h"
#include "import/disk.h"
#include "import/http.h"
#include "import/hub_replies.h"
#include "model/digest.h"

namespace millrace::import {
namespace {

constexpr std::size_t kMaxListingBytes = 32'000'000;

bool is_plain(std::string_view text) { return stays_inside(text) && percent_encoded(text, true) == text; }

fs::path expand_home(const std::string& path) {
  return path.starts_with("~/") ? home_directory() / path.substr(2) : fs::absolute(path);
}

fs::path hub_home() {
  if (const auto home = environment("HF_HOME")) return expand_home(*home);
  return expand_home(environment("XDG_CACHE_HOME").value_or("~/.cache")) / "huggingface";
}

bool is_switched_on(const char* variable) {
  const std::string value = lower(trim(environment(variable).value_or("")));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

std::optional<std::string> hub_token() {
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return std::nullopt;
  std::optional<std::string> token = environment("HF_TOKEN");
  // `hf auth login` writes this file.
  const fs::path saved = environment("HF_TOKEN_PATH").value_or(hub_home() / "token");
  std::error_code unreadable;
  if (!token && fs::is_regular_file(saved, unreadable)) token = read_text(saved);
  if (!token || trim(*token).empty()) return std::nullopt;
  if (printable(trim(*token)) != trim(*token))
    throw InputError("the Hugging Face token holds control characters");
  return std::string(trim(*token));
}

}  // namespace

std::optional<HubName> parse_hub_name(std::string_view text) {
  HubName name;
  for (const std::string_view prefix : {"https://", "hf://", "hf.co/", "huggingface.co/"}) {
    if (text.starts_with(prefix)) text.remove_prefix(prefix.size());
  }
  if (const std::size_t colon = text.find(':'); colon != std::string_view::npos) {
    name.variant = text.substr(colon + 1);
    text = text.substr(0, colon);
    if (!stays_inside(name.variant)) return std::nullopt;
    if (name.variant == "latest") name.variant.clear();  // Ollama's word for the default.
  }
  if (const std::size_t at = text.find('@'); at != std::string_view::npos) {
    name.revision = text.substr(at + 1);
    text = text.substr(0, at);
  }
  name.repository = text;
  if (std::ranges::count(text, '/') != 1 || !is_plain(text) || !is_plain(name.revision)) return std::nullopt;
  return name;
}

fs::path hub_cache_directory() {
  for (const char* variable : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = environment(variable)) return expand_home(*folder);
  }
  return hub_home() / "hub";
}

fs::path repository_folder(const HubName& name) {
  const std::vector<std::string_view> words = split(name.repository, '/');
  return hub_cache_directory() / std::format("models--{}--{}", words[0], words[1]);
}

bool link_if_cached(const fs::path& snapshot, const std::string& file, const std::string& hash) {
  const fs::path link = snapshot / file;
  const fs::path blob = snapshot.parent_path().parent_path() / "blobs" / hash;
  std::error_code failed;
  if (stays_inside(file) && model::is_hex(hash, 64) && !fs::exists(link, failed) &&
      fs::exists(blob, failed)) {
    fs::create_directories(link.parent_path(), failed);
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, failed);
  }
  return fs::exists(link, failed);
}

HubRepository::HubRepository(HubName name)
    : name_(std::move(name)),
      endpoint_(trim(environment("HF_ENDPOINT").value_or("https://huggingface.co"))),
      token_(hub_token()) {
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
  folder_ = repository_folder(name_);

  const bool offline = is_switched_on("HF_HUB_OFFLINE");
  try {
    offline_because_ = offline ? "HF_HUB_OFFLINE is set" : list_from_hub();
  } catch (const InputError& refusal) {
    if (!list_from_cache()) throw;
    offline_because_ = refusal.what();
  }
  if (offline_because_.empty()) return;
  if (!list_from_cache()) {
    throw Error("{} is not in {}, and {}", name_.repository, hub_cache_directory().string(),
                offline_because_);
  }
  if (!offline) log::warning("using the cached copy of {}: {}", name_.repository, offline_because_);
}

void HubRepository::check_access(const HttpResponse& response, const std::string& what) const {
  if (response.status != 401 && response.status != 403 && response.status != 404) return;
  if (!token_trouble_.empty()) {
    throw InputError(
        "{} refused your token ({}), and does not show {} without one; set HF_TOKEN to a valid token",
        endpoint_, token_trouble_, what);
  }
  throw InputError(
      "{} was not found at {}, or access to it was refused ({}); check the name, and for a private or gated "
      "model {}",
      what, endpoint_, response.trouble(), token_ ? "that your token may read it" : "set HF_TOKEN");
}

std::string HubRepository::list_from_hub() {
  const std::string url = std::format("{}/api/models/{}/revision/{}", endpoint_, name_.repository,
                                      percent_encoded(name_.revision, false));
  std::string body;
  const auto receive = [&](long, std::string_view bytes) {
    return (body += bytes).size() < kMaxListingBytes;
  };
  HttpResponse response;
  // With a cached copy there is no need to wait for a hub that fails.
  const bool has_copy = fs::exists(folder_ / "refs" / name_.revision);
  for (Backoff patience;; body.clear()) {
    response = perform({.url = url, .token = token_, .receive = receive});
    if (response.status == 401 && token_) {  // An expired token is refused even for a public model.
      token_.reset();
      token_trouble_ = response.trouble();
    } else if (!response.may_pass() || has_copy || response.is_misdirected ||
               !patience.waits_after(response, name_.repository)) {
      break;
    }
  }
  if (!response.failure.empty()) return std::format("{} cannot be reached: {}", endpoint_, response.failure);
  check_access(response,
               name_.revision == "main" ? name_.repository : name_.repository + '@' + name_.revision);
  if (response.status != 200) return std::format("{} answers with {}", endpoint_, response.trouble());
  if (!token_trouble_.empty())
    log::warning("going on without your token, which the hub refused ({})", token_trouble_);

  HubListing listing = read_listing(body, url);
  commit_ = std::move(listing.commit);
  files_ = std::move(listing.files);
  return {};
}

bool HubRepository::list_from_cache() {
  const fs::path reference = folder_ / "refs" / name_.revision;
  commit_ = fs::is_regular_file(reference) ? std::string(trim(read_text(reference))) : name_.revision;
  if (!model::is_hex(commit_, 40) || !fs::is_directory(snapshot())) return false;
  files_ = files_under(snapshot());
  return true;
}

bool HubRepository::has(std::string_view file) const {
  return std::ranges::find(files_, file) != files_.end();
}

RemoteFile HubRepository::locate(const std::string& file) const {
  RemoteFile remote{.label = std::format("{}/{}", name_.repository, printable(file)), .token = token_};
  if (!has(file) && offline_because_.empty())
    throw InputError("{} is missing from the repository", remote.label);
  if (!offline_because_.empty())
    throw Error("{} is not in the cache, and {}", remote.label, offline_because_);
  remote.url =
      std::format("{}/{}/resolve/{}/{}", endpoint_, name_.repository, commit_, percent_encoded(file, true));
  HttpResponse response;
  for (Backoff patience;;) {
    response = perform({.url = remote.url, .token = token_});
    if (!response.may_pass() || describes_large_file(response) ||
        !patience.waits_after(response, remote.label))
      break;
  }
  if (!describes_large_file(response)) check_access(response, remote.label);
  read_file_head(std::move(response), remote);
  return remote;
}

bool HubRepository::is_cached(const std::string& file) const {
  if (fs::exists(snapshot() / file)) return true;
  return fs::exists(folder_ / "blobs") && link_if_cached(snapshot(), file, locate(file).hash);
}

void HubRepository::fetch_one(const std::string& file) const {
  const fs::path link = snapshot() / file;
  if (has(file) && fs::exists(link)) return;
  const RemoteFile remote = locate(file);
  const bool hashed = model::is_hex(remote.hash, 64) || model::is_hex(remote.hash, 40);
  const std::string blob_name = hashed ? remote.hash : model::sha256_of(remote.url);
  const fs::path blob = folder_ / "blobs" / blob_name;

  const FileLock lock(hub_cache_directory() / ".locks" / folder_.filename() / (blob_name + ".lock"));
  if (fs::exists(link)) return;
  const bool ours = !fs::exists(blob);
  if (ours) download(remote, blob);
  fs::create_directories(link.parent_path());
  fs::remove(link);  // A dangling link may be in the way.
  std::error_code no_links_here;
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, no_links_here);
  if (no_links_here) ours ? fs::rename(blob, link) : static_cast<void>(fs::copy_file(blob, link));
  if (ours) note_download(name_.repository, link);
}

void HubRepository::fetch(const std::vector<std::string>& files) const {
  for (const std::string& file : files) fetch_one(file);
  const fs::path reference = folder_ / "refs" / name_.revision;
  if (name_.revision != commit_ && (!fs::exists(reference) || trim(read_text(reference)) != commit_))
    write_file(reference, commit_);
}

}  // namespace millrace::import
