#pragma once

#include <optional>

#include "base/segment.h"
#include "store/disk.h"
#include "wire/secret.h"

// The files of the store. docs/formats.md describes them.
namespace millrace::store {

// Some layers of a segment, which are one file.
struct FileKey {
  SegmentName name;
  int begin_layer = 0;
  int end_layer = 0;

  [[nodiscard]] LayerRange layers() const { return {begin_layer, end_layer}; }
  [[nodiscard]] std::string file_name() const;
  // Empty for any file that this version of the format did not name.
  static std::optional<FileKey> parse(const std::string& file_name);
  auto operator<=>(const FileKey&) const = default;
};

std::uint64_t file_bytes(const SegmentBytes& bytes);

// Encrypts each layer by itself, so that it can be read by itself. Throws Error.
void write_segment(Disk& disk, const wire::Key& key, SegmentName name, SegmentBytes bytes);

// Reads `layers`, which the file must have, but stops before a layer that would pass `most_bytes`, unless
// that is the first. `size` is the file's. Throws Error unless they are just as they were written with this
// key.
SegmentBytes read_segment(const Disk& disk, const wire::Key& key, const FileKey& file, std::uint64_t size,
                          LayerRange layers, std::uint64_t most_bytes);

}  // namespace millrace::store
