#include "import/cache.h"

#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <limits>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "import/disk.h"
#include "import/remote_model.h"
#include "model/digest.h"
#include "model/embedding_model.h"
#include "model/input_file.h"
#include "model/model_file.h"

namespace millrace::import {
namespace {

fs::path models_directory() { return cache_directory() / "models"; }

// A folder for each owner and repository, of symbolic links into Hugging Face's cache.
fs::path downloads_directory() { return cache_directory() / "downloads"; }

std::vector<fs::path> children(const fs::path& folder) {
  std::error_code absent;
  std::vector<fs::path> paths{fs::directory_iterator(folder, absent), fs::directory_iterator()};
  std::ranges::sort(paths);
  return paths;
}

bool opens(const fs::path& gguf) {
  if (!fs::exists(gguf)) return false;
  try {
    return model::embedding_kind(gguf) || model::ModelFile(gguf).shape().layers > 0;
  } catch (const InputError& error) {
    log::warning("importing again, since the cached file is damaged: {}", error.what());
    return false;
  }
}

CacheEntry measured(CacheEntry entry) {
  entry.idle_s = std::numeric_limits<std::int32_t>::max();
  for (const fs::path& file : entry.files) {
    struct stat status{};
    if (lstat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    entry.bytes += status.st_size;
    entry.idle_s = std::clamp(std::difftime(std::time(nullptr), std::max(status.st_atime, status.st_mtime)),
                              0.0, entry.idle_s);
  }
  return entry;
}

CacheEntry downloaded(const fs::path& notes) {
  CacheEntry entry{.kind = CacheEntry::Kind::kDownload,
                   .name = notes.lexically_relative(downloads_directory())};
  for (const fs::path& note : children(notes)) {
    std::error_code gone;
    const fs::path link = fs::read_symlink(note, gone);
    const fs::path blob = fs::canonical(note, gone);
    entry.files.push_back(note);
    if (gone) continue;
    entry.path = link.parent_path();
    entry.files.push_back(link);
    if (fs::is_symlink(link)) entry.files.push_back(blob);
  }
  return measured(entry);
}

}  // namespace

fs::path cached_import(const std::string& name, int recipe, const std::vector<fs::path>& sources,
                       const std::function<void(const fs::path&)>& write) {
  std::string state = std::to_string(recipe);
  for (const fs::path& source : sources) state += '\n' + model::InputFile(source).identity();
  std::string stem = name.substr(name.size() - std::min<std::size_t>(name.size(), 120));
  std::ranges::replace_if(
      stem, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '_'; }, '-');
  stem += '-' + model::sha256_of(fs::canonical(sources.front()).string()).substr(0, 8);
  fs::path path = models_directory() / std::format("{}-{}.gguf", stem, model::sha256_of(state).substr(0, 8));

  // The first look takes no lock, so that a read-only cache works.
  if (opens(path)) return path;
  const FileLock lock(models_directory() / (stem + ".lock"));
  if (opens(path)) return path;
  // Removes imports of earlier states of the sources, and whatever a killed run left.
  for (const fs::path& old : children(models_directory())) {
    if (old.filename().string().starts_with(stem + '-')) fs::remove(old);
  }
  write(path);
  return path;
}

void note_download(const std::string& repository, const fs::path& file) {
  const fs::path note = downloads_directory() / repository / model::sha256_of(file.string()).substr(0, 16);
  std::error_code only_missed_by_the_list;
  fs::create_directories(note.parent_path(), only_missed_by_the_list);
  fs::create_symlink(file, note, only_missed_by_the_list);
}

std::vector<CacheEntry> list_cache() {
  std::vector<CacheEntry> entries;
  for (const fs::path& path : children(models_directory())) {
    if (path.extension() != ".lock")
      entries.push_back(measured({.name = path.filename(), .path = path, .files = {path}}));
  }
  for (const fs::path& owner : children(downloads_directory())) {
    for (const fs::path& notes : children(owner)) {
      if (CacheEntry entry = downloaded(notes); entry.bytes > 0) entries.push_back(std::move(entry));
    }
  }
  for (const fs::path& folder : {model::parts_directory(), headers_directory()}) {
    for (const fs::path& path : children(folder)) {
      entries.push_back(measured(
          {.kind = CacheEntry::Kind::kPart, .name = path.filename(), .path = path, .files = {path}}));
    }
  }
  for (const fs::path& folder : children(conversations_directory())) {
    CacheEntry entry = measured({.kind = CacheEntry::Kind::kConversations,
                                 .name = "conversations of worker " + folder.filename().string(),
                                 .path = folder,
                                 .files = children(folder)});
    if (entry.bytes > 0) entries.push_back(std::move(entry));
  }
  return entries;
}

void remove_entry(const CacheEntry& entry) {
  for (const fs::path& file : entry.files) {
    std::error_code error;
    fs::remove(file, error);
    if (error) throw Error("cannot remove {}: {}", file.string(), error.message());
  }
}

}  // namespace millrace::import
