#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "model/input_file.h"
#include "model/metadata.h"
#include "model/shape.h"
#include "model/tensors.h"

namespace millrace::model {

// A checked view of a model's GGUF files, which stay open. Copies are cheap and any thread may call it.
// A truncated or corrupt file, and a model that llama.cpp cannot run, throw InputError.
class ModelFile {
 public:
  // Opens a whole model. For a split model, name any of its files. A caller that can only use a model of the
  // `expected` shape passes that shape, which spares examining the model.
  explicit ModelFile(const fs::path& gguf, const Shape* expected = nullptr);
  // Opens a whole model, calling `open` for each of its files.
  ModelFile(const fs::path& gguf, const std::function<InputFile(const fs::path&)>& open,
            const Shape* expected);
  // Some parts of a model, in any order; the metadata must be among them. shape() describes the whole model.
  static ModelFile from_parts(const std::vector<fs::path>& parts);

  // One group member's share of a whole model: its tensors and parts are smaller, and shape() is the same.
  // Throws InputError if the model cannot be divided so.
  [[nodiscard]] ModelFile divided(const GroupShare& share) const;

  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] const Metadata& metadata() const;
  [[nodiscard]] const std::vector<fs::path>& files() const;
  // Differs once any of the files has been replaced or written to.
  [[nodiscard]] std::string identity() const;
  // One of the files that has been written to or replaced since it was opened, if any.
  [[nodiscard]] std::optional<fs::path> changed_file() const;
  // A GGUF on this machine with the model's tokenizer. For a model that is elsewhere, it is written to the
  // cache.
  [[nodiscard]] fs::path vocabulary_file() const;
  // Whether every part that `range` needs is here.
  [[nodiscard]] bool holds(LayerRange range) const;

  [[nodiscard]] const std::vector<Tensor>& tensors() const;
  [[nodiscard]] std::vector<const Tensor*> tensors(Part part) const;
  [[nodiscard]] const Tensor* find(std::string_view name) const;  // Null if absent.
  // Fills `out` with the tensor's bytes from `offset` on.
  void read(const Tensor& tensor, std::uint64_t offset, std::span<char> out) const;

  // The size of a part as a GGUF file. That file's bytes are made as read_part() reads them, and depend on
  // nothing but the part's content.
  [[nodiscard]] std::uint64_t part_bytes(Part part) const;
  // Fills `out` from `offset` on, and returns how much it wrote: less than out.size() only at the end.
  [[nodiscard]] std::size_t read_part(Part part, std::uint64_t offset, std::span<char> out) const;
  // The part's SHA-256 in hexadecimal. The first call reads the part, and the answer is kept on disk until
  // the file changes. A remote model is not read: its parts are named by the hashes of its files.
  [[nodiscard]] std::string part_sha256(Part part) const;

 private:
  struct Contents;
  explicit ModelFile(std::shared_ptr<const Contents> contents);
  std::shared_ptr<const Contents> contents_;
};

// Where the hashes of models' parts are remembered.
fs::path hashes_directory();
// Reads the file the first time; the answer is kept on disk until the file changes.
std::string remembered_sha256(const fs::path& path);
void remember_sha256(const fs::path& path, const std::string& sha256);

// Where a worker keeps a part. Throws InputError unless `sha256` is 64 lower-case hexadecimal digits.
fs::path part_path(std::string_view sha256);
fs::path parts_directory();

}  // namespace millrace::model
