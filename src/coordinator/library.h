#pragma once

#include <map>
#include <mutex>

#include "model/model_file.h"
#include "wire/frame.h"

namespace millrace::coordinator {

// The model as workers get it: parts named by their hashes. Any thread may read it.
class Library {
 public:
  // Hashes every part, which reads the whole model the first time.
  explicit Library(model::ModelFile model);

  [[nodiscard]] const model::Shape& shape() const { return model_.shape(); }
  [[nodiscard]] const std::string& hash() const { return hash_; }  // Of all the parts' hashes.
  [[nodiscard]] const std::vector<std::uint8_t>& metadata() const { return metadata_; }
  [[nodiscard]] std::vector<std::string> part_hashes() const;  // In the order of Shape::parts().
  [[nodiscard]] std::vector<std::unique_ptr<wire::PartT>> parts(LayerRange layers) const;

  // A Chunk or a Part, or a Refused that says why there is none. Dividing a part reads it the first time.
  [[nodiscard]] wire::Frame answer(const wire::FetchT& fetch) const;
  [[nodiscard]] wire::Frame answer(const wire::DivideT& divide) const;

 private:
  using Source = std::pair<model::ModelFile, model::Part>;

  [[nodiscard]] Source source_of(const std::string& sha256) const;

  model::ModelFile model_;
  std::map<model::Part, std::string> hashes_;
  std::string hash_;
  std::vector<std::uint8_t> metadata_;
  mutable std::mutex mutex_;                       // Guards the rest.
  mutable std::map<std::string, Source> sources_;  // By hash, with the shares that have been asked for.
  mutable std::vector<std::pair<GroupShare, model::ModelFile>> shares_;
};

}  // namespace millrace::coordinator
