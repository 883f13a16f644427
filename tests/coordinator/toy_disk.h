#pragma once

#include "base/error.h"
#include "store/disk.h"
#include "toy_engine.h"
#include "world.h"

namespace millrace::toy {

// A disk in memory, which may outlive its worker. It checks that no KV is written to it unencrypted.
class Disk final : public store::Disk {
 public:
  explicit Disk(World& world) : world_(world) {}

  [[nodiscard]] std::vector<File> list() const override {
    std::vector<File> all;
    all.reserve(files_.size());
    for (const auto& [name, content] : files_) all.push_back({name, content.size()});
    return all;
  }
  [[nodiscard]] std::string read(const std::string& name, std::uint64_t offset,
                                 std::size_t bytes) const override {
    if (!files_.contains(name) || offset + bytes > files_.at(name).size())
      throw Error("{} is cut short", name);
    return files_.at(name).substr(offset, bytes);
  }
  void write(const std::string& name, std::span<const std::string> parts) override {
    std::string& content = files_[name] = "";
    for (const std::string& part : parts) content += part;
    require(content.find(kPlainKv) == std::string::npos, "KV is encrypted on disk");
    if (failing_writes == 0) return;
    --failing_writes;
    ++world_.tally["writes to a full disk"];
    content.resize(content.size() / 2);
    throw Error("the disk is full");
  }
  void touch(const std::string& /*name*/) override {}
  void remove(const std::string& name) override { files_.erase(name); }
  [[nodiscard]] std::int64_t spare_bytes() const override { return 1'000'000'000; }

  // Cuts some files short, as a loss of power does, changes a byte in others, and swaps the contents of
  // others.
  void damage() {
    std::string* previous = nullptr;
    for (auto& [name, content] : files_) {
      if (content.empty() || world_.one_in(2)) continue;
      ++world_.tally["damaged files"];
      const std::size_t place = world_.random.below(content.size());
      if (world_.one_in(3)) {
        content.resize(place);
      } else if (previous != nullptr && world_.one_in(2)) {
        std::swap(content, *previous);
      } else {
        content[place] ^= 1;
      }
      previous = &content;
    }
  }

  int failing_writes = 0;

 private:
  World& world_;
  std::map<std::string, std::string> files_;
};

}  // namespace millrace::toy
