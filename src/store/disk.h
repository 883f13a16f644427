#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace millrace::store {

// A flat set of files: a Folder in a worker, and a map in a seeded test. Any thread may call it.
class Disk {
 public:
  struct File {
    std::string name;
    std::uint64_t bytes = 0;
    double idle_s = 0;  // Since it was written or touched.
  };

  virtual ~Disk() = default;

  [[nodiscard]] virtual std::vector<File> list() const = 0;
  // These two throw Error. A write that fails may leave a part of the file.
  [[nodiscard]] virtual std::string read(const std::string& name, std::uint64_t offset,
                                         std::size_t bytes) const = 0;
  virtual void write(const std::string& name, std::span<const std::string> parts) = 0;
  // These two do nothing if they fail.
  virtual void touch(const std::string& name) = 0;
  virtual void remove(const std::string& name) = 0;
  // How much more may be written while leaving the disk room for others. Negative if it has too little.
  [[nodiscard]] virtual std::int64_t spare_bytes() const = 0;
  // Removes the files that other workers have left beside this one's, if they have been idle this long.
  virtual void sweep(double /*idle_s*/) {}
};

}  // namespace millrace::store
