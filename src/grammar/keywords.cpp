#include "grammar/keywords.h"

#include <nlohmann/json.hpp>

#include <cmath>

#include "base/text.h"

namespace millrace::grammar {

const Json& member(const Json& part, std::string_view keyword) {
  static const Json kNone;
  const auto found = part.find(keyword);
  return found == part.end() ? kNone : *found;
}

bool is_whole(const Json& number) {
  return number.is_number() && std::trunc(number.get<double>()) == number.get<double>();
}

const char* tuple_keyword(const Json& part) {
  return member(part, "items").is_array() ? "items" : "prefixItems";
}

const Json* find_reference(const Json& root, const Json& reference) {
  const std::string pointer = reference.is_string() ? percent_decoded(reference.get<std::string>()) : "";
  if (!pointer.starts_with('#')) return nullptr;
  try {
    return &root.at(Json::json_pointer(pointer.substr(1)));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

}  // namespace millrace::grammar
