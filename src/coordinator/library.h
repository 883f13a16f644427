#pragma once

#include <map>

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

  // A Chunk, or a Refused that says why there is none.
  [[nodiscard]] wire::Frame answer(const wire::FetchT& fetch) const;

 private:
  [[nodiscard]] std::vector<std::uint8_t> read(model::Part part, std::uint64_t offset,
                                               std::size_t bytes) const;

  model::ModelFile model_;
  std::map<model::Part, std::string> hashes_;
  std::string hash_;
  std::vector<std::uint8_t> metadata_;
};

}  // namespace millrace::coordinator
