#pragma once

#include "import/hub.h"
#include "model/model_file.h"

namespace millrace::import {

// The files of one GGUF model on the hub.
struct HubModel {
  struct File {
    std::string name;
    std::string sha256;
  };
  std::string repository;
  std::string commit;
  std::vector<File> files;
};

// A model that stays on the hub. Only its header is downloaded, and is kept in the cache. Reading a tensor
// asks the hub for those bytes, and may throw Error.
struct RemoteModel {
  HubModel origin;
  model::ModelFile file;
};

model::InputFile open_remote_file(const HubRepository& repository, const std::string& gguf);
RemoteModel open_remote(const HubRepository& repository, const std::string& gguf,
                        const model::Shape* expected = nullptr);
// Opens the model with this machine's own hub endpoint and token.
model::ModelFile open_remote(const HubModel& origin, const model::Shape& expected);

// The model's first file, if Hugging Face's cache holds them all. Asks nothing of the hub.
std::optional<fs::path> find_downloaded(const HubModel& origin);

// Whether the tensors of `fetched`, which has all of the model's parts, are those of the files whose hashes
// the hub publishes. The hub has no hash for anything less than a file. Throws Error if the hub gives no
// headers.
bool has_published_hashes(const model::ModelFile& fetched, const HubModel& origin);

// Where the headers are kept.
fs::path headers_directory();

}  // namespace millrace::import
