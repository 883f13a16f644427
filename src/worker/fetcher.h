#pragma once

#include <atomic>
#include <set>

#include "base/progress.h"
#include "model/model_file.h"
#include "wire/client.h"
#include "worker/options.h"
#include "worker/part_cache.h"

namespace millrace::worker {

// What the thread that fetches weights needs of its worker.
struct FetchContext {
  const Options& options;
  const wire::Key& key;
  const std::atomic<bool>& cancelled;
  std::function<void(wire::TransferT)> report;  // Called with the progress about twice a second.
};

// Fills the cache with parts: from the workers that hold them, else from the hub, else through the
// coordinator. A source that fails is not asked again, and the next goes on from the same byte.
class Fetcher {
 public:
  // A part to fetch.
  struct Wanted {
    wire::PartT part;
    model::Part place;  // Which part of the model it is, for reading it from the hub.
  };
  // Opens the model on the hub, or throws Error.
  using OpenHub = std::function<model::ModelFile()>;

  // `open_hub` is null unless the coordinator has only the model's header.
  Fetcher(const FetchContext& context, OpenHub open_hub)
      : context_(context), is_sealed_(open_hub), open_hub_(std::move(open_hub)) {}

  // Returns the bytes that it fetched. Throws Error, before fetching any, if the disk has no room for them.
  std::uint64_t fetch(std::vector<Wanted> wanted);

 private:
  void fetch_one(const Wanted& wanted);
  void receive(const Wanted& wanted, PartialPart& file);
  void receive_from(const wire::Address& address, const wire::PartT& part, PartialPart& file);
  void receive_from_hub(const Wanted& wanted, PartialPart& file);
  void append(PartialPart& file, std::string_view bytes, const std::string& source);

  const FetchContext& context_;
  bool is_sealed_;
  OpenHub open_hub_;  // Null once the hub has failed.
  std::optional<model::ModelFile> hub_;
  std::map<std::string, wire::Client> clients_;
  std::set<std::string> failed_;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t fetched_bytes_ = 0;
  double started_s_ = 0;
  double reported_s_ = 0;
  Progress progress_{"Fetching weights"};
};

}  // namespace millrace::worker
