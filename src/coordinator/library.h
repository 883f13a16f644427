#pragma once

#include <map>
#include <mutex>

#include "coordinator/listing.h"
#include "model/embedding_model.h"
#include "model/model_file.h"

namespace millrace::coordinator {

// One model's parts, as workers fetch them. Any thread may read it.
class Library {
 public:
  // Hashes every part, which reads the whole model the first time. A model on the `hub` is not read.
  explicit Library(model::ModelFile model, std::optional<wire::HubT> hub = {});
  explicit Library(std::shared_ptr<const model::EmbeddingModel> model);

  [[nodiscard]] const std::shared_ptr<const Listing>& listing() const { return listing_; }
  [[nodiscard]] bool has(const std::string& sha256) const;
  [[nodiscard]] std::optional<fs::path> changed_file() const;

  // A Fetch is answered with a Chunk and a Shard with a Part, or either with a Refused that says why not. The
  // first Shard for a share of a part reads the weights, to hash that share.
  [[nodiscard]] wire::Frame answer(const wire::FetchT& fetch) const;
  [[nodiscard]] wire::Frame answer(const wire::ShardT& shard) const;

 private:
  using Source = std::pair<model::ModelFile, model::Part>;

  [[nodiscard]] Source source_of(const std::string& sha256) const;
  [[nodiscard]] std::vector<std::uint8_t> chunk_at(const wire::FetchT& fetch) const;

  std::optional<model::ModelFile> model_;
  // Set instead of `model_` for an embedding model, whose only part is its file.
  std::shared_ptr<const model::EmbeddingModel> whole_;
  std::shared_ptr<const Listing> listing_;
  mutable std::mutex mutex_;  // Guards the members below.
  // Every part by its hash, including the group members' shares that have been asked for.
  mutable std::map<std::string, Source> sources_;
  mutable std::vector<std::pair<GroupShare, model::ModelFile>> shares_;
};

}  // namespace millrace::coordinator
