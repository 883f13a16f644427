#pragma once

#include "base/files.h"
#include "store/disk.h"

namespace millrace::store {

// The folder in which one worker stores conversations. Only its user can read it. Workers that share a cache
// directory each lock a numbered folder of their own.
class Folder final : public Disk {
 public:
  Folder();  // Throws Error if it cannot make or lock a folder.
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() override;

  [[nodiscard]] std::vector<File> list() const override;
  [[nodiscard]] std::string read(const std::string& name, std::uint64_t offset,
                                 std::size_t bytes) const override;
  void write(const std::string& name, std::span<const std::string> parts) override;
  void touch(const std::string& name) override;
  void remove(const std::string& name) override;
  [[nodiscard]] std::int64_t spare_bytes() const override;
  void sweep(double idle_s) override;

 private:
  fs::path path_;
  int lock_ = -1;
};

}  // namespace millrace::store
