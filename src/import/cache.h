#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/files.h"

// What Millrace keeps on disk about models.
namespace millrace::import {

// The imported GGUF called `name`, which `write` makes from the files `sources` unless it already has.
// Changing a source or the `recipe`'s number replaces it. Concurrent runs wait for each other.
fs::path cached_import(const std::string& name, int recipe, const std::vector<fs::path>& sources,
                       const std::function<void(const fs::path&)>& write);

// Records that Millrace, and not another program, put a file into Hugging Face's cache.
void note_download(const std::string& repository, const fs::path& file);

struct CacheEntry {
  enum class Kind { kImport, kDownload, kPart, kConversations };
  Kind kind = Kind::kImport;
  std::string name;
  fs::path path;
  std::uint64_t bytes = 0;
  // Seconds since the entry was last read or written, as far as the file system tracks that.
  double idle_s = 0;
  std::vector<fs::path> files;  // The files that remove_entry() deletes.
};

// Each import, each downloaded repository, each part that a worker was sent, and each worker's conversations.
std::vector<CacheEntry> list_cache();

// Programs that have an entry open go on using it; others make it again when they need it.
void remove_entry(const CacheEntry& entry);

}  // namespace millrace::import
