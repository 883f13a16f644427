#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace millrace::model {

// An object in a JSON file, such as config.json. A null counts as absent. A value of the wrong type, or an
// absent one without a fallback, throws InputError naming the file and the key.
class Config {
 public:
  explicit Config(const fs::path& path);
  Config(std::string_view json, std::string file);
  // Reads the file, or gives an empty Config if there is no such file.
  static Config if_present(const fs::path& path);
  // The objects in a file that holds a list of them.
  static std::vector<Config> listed_in(const fs::path& path);

  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] bool has(std::string_view key) const;
  // Whether the key is absent, or is a list or object with nothing in it.
  [[nodiscard]] bool is_empty(std::string_view key) const;
  [[nodiscard]] bool has_text(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> keys() const;

  [[nodiscard]] int integer(std::string_view key, std::optional<int> fallback = {}) const;
  [[nodiscard]] double number(std::string_view key, std::optional<double> fallback = {}) const;
  [[nodiscard]] bool flag(std::string_view key, bool fallback) const;
  [[nodiscard]] std::string text(std::string_view key, std::optional<std::string_view> fallback = {}) const;

  // These are empty if the key is absent. A single value counts as a list of one.
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> texts(std::string_view key) const;
  // Items are "a b" or ["a", "b"]; both come back as "a b".
  [[nodiscard]] std::vector<std::string> pairs(std::string_view key) const;
  [[nodiscard]] std::vector<Config> sections(std::string_view key) const;
  [[nodiscard]] Config section(std::string_view key) const;

  // Throws InputError: "<file>: <key> <complaint>".
  [[noreturn]] void refuse(std::string_view key, std::string_view complaint) const;

 private:
  using Json = nlohmann::json;  // Keeping keys in order would make reading a vocabulary quadratic.

  Config(std::shared_ptr<const Json> object, std::string file, std::string prefix);
  [[nodiscard]] const Json* find(std::string_view key) const;
  [[nodiscard]] std::vector<const Json*> list(std::string_view key) const;

  std::shared_ptr<const Json> object_;
  std::string file_;
  std::string prefix_;
};

}  // namespace millrace::model
