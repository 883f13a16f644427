#include "worker/weights.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "base/log.h"
#include "base/progress.h"
#include "base/units.h"
#include "model/digest.h"

namespace millrace::worker {
namespace {

constexpr std::uint64_t kChunksInFlight = 8;
constexpr int kMaxFruitlessAttempts = 10;

// A part being received. Workers that share a cache take turns by its lock.
class PartialFile {
 public:
  PartialFile(const fs::path& part, const std::atomic<bool>& cancelled) : path_(part.string() + ".partial") {
    std::error_code reported_by_open;
    fs::create_directories(part.parent_path(), reported_by_open);
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    if (descriptor_ < 0) throw Error("cannot write {}: {}", path_.string(), std::strerror(errno));
    while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      if (cancelled) {
        close(descriptor_);
        throw wire::LinkError({"cancelled"});
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile() { close(descriptor_); }

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const { return lseek(descriptor_, 0, SEEK_END); }
  void clear() const { check(ftruncate(descriptor_, 0)); }
  void sync() const { check(fsync(descriptor_)); }

  void append(std::span<const std::uint8_t> bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
      check(written);
      bytes = bytes.subspan(written);
    }
  }

 private:
  void check(ssize_t result) const {
    if (result >= 0) return;
    const int cause = errno;
    unlink(path_.c_str());
    throw Error("cannot write {}: {}", path_.string(), std::strerror(cause));
  }

  fs::path path_;
  int descriptor_ = -1;
};

class Fetcher {
 public:
  Fetcher(const Options& options, const wire::Key& key, const std::atomic<bool>& cancelled,
          std::uint64_t total_bytes)
      : options_(options), key_(key), cancelled_(cancelled), total_bytes_(total_bytes) {}

  [[nodiscard]] std::uint64_t fetched_bytes() const { return fetched_bytes_; }

  void fetch(const wire::PartT& part) {
    const fs::path path = model::part_path(part.sha256);
    const PartialFile file(path, cancelled_);
    if (fs::exists(path)) {  // Another worker on this machine got there first.
      fs::remove(file.path());
      return;
    }
    // What an earlier attempt left may be damaged, so a wrong hash earns one more try from the start.
    for (int attempt = 0; attempt < 2; ++attempt) {
      receive_despite_breaks(part, file);
      if (model::sha256_of_file(file.path()) == part.sha256) {
        file.sync();
        return fs::rename(file.path(), path);
      }
      file.clear();
    }
    fs::remove(file.path());
    throw Error("the weights sent do not have the hash {}; the coordinator's model file has changed",
                part.sha256);
  }

 private:
  void receive_despite_breaks(const wire::PartT& part, const PartialFile& file) {
    for (int fruitless = 0;;) {
      const std::uint64_t before = fetched_bytes_;
      try {
        return receive_rest(part, file);
      } catch (const wire::LinkError& error) {
        fruitless = fetched_bytes_ > before ? 0 : fruitless + 1;
        if (cancelled_ || fruitless == kMaxFruitlessAttempts) throw;
        log::warning("{}; resuming the transfer", error.what());
        client_.reset();
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
      }
    }
  }

  void receive_rest(const wire::PartT& part, const PartialFile& file) {
    if (!client_) {
      client_.emplace(key_, options_.coordinator, &cancelled_);
      client_->channel().set_patience(wire::kClientPatienceS);
    }
    for (std::uint64_t have = file.size(), asked = have; have < part.bytes;) {
      for (; asked < std::min(part.bytes, have + kChunksInFlight * wire::kChunkBytes);
           asked += wire::kChunkBytes) {
        client_->send(wire::encode(wire::FetchT{.sha256 = part.sha256, .offset = asked}));
      }
      const auto chunk = client_->receive<wire::ChunkT>();
      if (chunk.bytes.size() != std::min<std::uint64_t>(wire::kChunkBytes, part.bytes - have)) {
        throw Error("the coordinator sent a piece of weights of the wrong size");
      }
      file.append(chunk.bytes);
      have += chunk.bytes.size();
      fetched_bytes_ += chunk.bytes.size();
      progress_.update(static_cast<double>(fetched_bytes_) / total_bytes_, format_bytes(fetched_bytes_));
    }
  }

  const Options& options_;
  const wire::Key& key_;
  const std::atomic<bool>& cancelled_;
  std::uint64_t total_bytes_;
  std::uint64_t fetched_bytes_ = 0;
  std::optional<wire::Client> client_;
  Progress progress_{"Fetching weights"};
};

// --model, then whatever this user has imported.
std::vector<fs::path> local_models(const Options& options) {
  std::vector<fs::path> paths;
  if (!options.model.empty()) paths.push_back(options.model);
  std::error_code absent;
  for (fs::recursive_directory_iterator it(cache_directory() / "models", absent), end; it != end;
       it.increment(absent)) {
    if (it->path().extension() == ".gguf") paths.push_back(it->path());
  }
  return paths;
}

std::optional<model::ModelFile> find_local(const wire::AssignT& assign, const model::Shape& shape,
                                           const std::vector<model::Part>& parts, const Options& options) {
  for (const fs::path& path : local_models(options)) {
    try {
      model::ModelFile model(path, &shape);
      for (std::size_t i = 0; i < parts.size(); ++i) {
        if (model.part_sha256(parts[i]) != assign.parts[i]->sha256) {
          throw Error("{}: its {} has another hash than the coordinator's", path.string(),
                      shape.name_of(parts[i]));
        }
      }
      return model;
    } catch (const Error& error) {
      if (path == options.model) log::warning("{}; fetching the weights instead", error.what());
    }
  }
  return std::nullopt;
}

std::vector<wire::PartT> own_parts(const wire::AssignT& assign, const Options& options, const wire::Key& key,
                                   const std::atomic<bool>& cancelled) {
  std::vector<wire::PartT> parts;
  parts.reserve(assign.parts.size());
  for (const auto& part : assign.parts) parts.push_back(*part);
  if (!assign.share) return parts;
  wire::Client client(key, options.coordinator, &cancelled);
  client.channel().set_patience(wire::kClientPatienceS);
  for (wire::PartT& part : parts) {
    wire::DivideT divide;
    divide.sha256 = part.sha256;
    divide.share = std::make_unique<wire::ShareT>(*assign.share);
    client.send(wire::encode(std::move(divide)));
    part = client.receive<wire::PartT>();
  }
  return parts;
}

}  // namespace

model::ModelFile open_metadata(const std::vector<std::uint8_t>& bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const fs::path path = model::part_path(model::sha256_of(text));
  write_file(path, text);
  return model::ModelFile::from_parts({path});
}

Weights obtain_weights(const wire::AssignT& assign, const model::Shape& shape, const Options& options,
                       const wire::Key& key, const std::atomic<bool>& cancelled) {
  const std::vector<model::Part> parts = shape.parts({assign.begin, assign.end});
  if (parts.size() != assign.parts.size())
    throw Error("the coordinator listed the wrong parts for these layers");
  if (auto model = find_local(assign, shape, parts, options))
    return {model->divided(wire::share_in(assign.share))};
  const std::vector<wire::PartT> wanted = own_parts(assign, options, key, cancelled);

  std::vector<fs::path> paths;
  std::vector<const wire::PartT*> missing;
  std::uint64_t missing_bytes = 0;
  for (const wire::PartT& part : wanted) {
    const fs::path& path = paths.emplace_back(model::part_path(part.sha256));
    if (fs::exists(path) && model::sha256_of_file(path) == part.sha256) continue;
    if (fs::remove(path)) log::warning("{} was damaged; fetching it again", path.string());
    missing.push_back(&part);
    missing_bytes += part.bytes;
  }
  Fetcher fetcher(options, key, cancelled, missing_bytes);
  for (const wire::PartT* part : missing) fetcher.fetch(*part);
  return {model::ModelFile::from_parts(paths), fetcher.fetched_bytes()};
}

}  // namespace millrace::worker
