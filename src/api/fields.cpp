#include "api/fields.h"

#include <nlohmann/json.hpp>

#include <cmath>

#include "api/http.h"
#include "base/error.h"

namespace millrace::api {

Json parse_body(std::string_view body) try {
  return parse_request_json(body, "The request body");
} catch (const InputError& error) {
  throw Refusal(400, "invalid_request", std::format("The request is refused: {}.", error.what()));
}

Field::Field(const Json* value, std::string path)
    : value_(value != nullptr && value->is_null() ? nullptr : value), path_(std::move(path)) {}

Field Field::operator[](std::string_view key) const {
  std::string path = path_.empty() ? std::string(key) : std::format("{}.{}", path_, key);
  if (value_ == nullptr) return {nullptr, std::move(path)};
  const auto member = object().find(key);
  return {member == value_->end() ? nullptr : &*member, std::move(path)};
}

const Json& Field::json() const {
  if (value_ == nullptr) refuse("is required", "missing_required_parameter");
  return *value_;
}

const Json& Field::object() const {
  if (!json().is_object()) refuse("must be an object", "invalid_type");
  return *value_;
}

const std::string& Field::text() const {
  if (!json().is_string()) refuse("must be a string", "invalid_type");
  return value_->get_ref<const std::string&>();
}

std::string Field::text_or(std::string_view otherwise) const {
  return *this ? text() : std::string(otherwise);
}

bool Field::flag(bool otherwise) const {
  if (value_ == nullptr) return otherwise;
  if (!value_->is_boolean()) refuse("must be true or false", "invalid_type");
  return value_->get<bool>();
}

float Field::number(float otherwise, float least, float most) const {
  if (value_ == nullptr) return otherwise;
  if (!value_->is_number() || value_->get<double>() < least || value_->get<double>() > most)
    refuse(std::format("must be a number from {} to {}", least, most));
  return value_->get<float>();
}

int Field::integer(int otherwise, int least, int most) const {
  if (value_ == nullptr) return otherwise;
  const double number = value_->is_number() ? value_->get<double>() : 0.5;
  if (number != std::floor(number) || number < least || number > most)
    refuse(std::format("must be a whole number from {} to {}", least, most));
  return static_cast<int>(number);
}

std::vector<Field> Field::items(std::size_t most) const {
  std::vector<Field> all;
  if (value_ == nullptr) return all;
  if (!value_->is_array()) refuse("must be an array", "invalid_type");
  if (value_->size() > most) refuse(std::format("may have at most {} items", most));
  for (const Json& item : *value_) all.emplace_back(&item, std::format("{}[{}]", path_, all.size()));
  return all;
}

void Field::refuse(std::string_view problem, std::string code) const {
  const std::string subject = path_.empty() ? "The request body" : std::format("'{}'", path_);
  throw Refusal(400, std::move(code), std::format("{} {}.", subject, problem), path_);
}

}  // namespace millrace::api
