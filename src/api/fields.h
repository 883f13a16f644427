#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace millrace::api {

// A request's body as JSON. Throws Refusal.
Json parse_body(std::string_view body);

// A value in a request, with the path that leads to it. Null counts as absent. Whatever has the wrong type or
// range throws a Refusal that names the path.
class Field {
 public:
  Field(const Json* value, std::string path);

  [[nodiscard]] Field operator[](std::string_view key) const;
  explicit operator bool() const { return value_ != nullptr; }

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const Json& json() const;
  [[nodiscard]] const Json& object() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::string text_or(std::string_view otherwise) const;
  [[nodiscard]] bool flag(bool otherwise = false) const;
  [[nodiscard]] float number(float otherwise, float least, float most) const;
  [[nodiscard]] int integer(int otherwise, int least, int most) const;
  [[nodiscard]] std::vector<Field> items(std::size_t most) const;

  [[noreturn]] void refuse(std::string_view problem, std::string code = "invalid_value") const;

 private:
  const Json* value_;
  std::string path_;
};

}  // namespace millrace::api
