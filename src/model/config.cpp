#include "model/config.h"

#include <nlohmann/json.hpp>

#include <limits>

#include "base/error.h"
#include "base/text.h"

namespace millrace::model {

namespace {

// The parsed value is never copied or printed, so no depth of nesting can overflow the stack.
std::shared_ptr<const nlohmann::json> parsed(std::string_view json, const std::string& file) try {
  return std::make_shared<nlohmann::json>(nlohmann::json::parse(json));
} catch (const nlohmann::json::exception& error) {
  const std::string_view cause = error.what();
  throw InputError("{}: not valid JSON: {}", file, printable(cause.substr(cause.find("] ") + 2, 200)));
}

}  // namespace

Config::Config(const fs::path& path) : Config(read_text(path), path.string()) {}

Config::Config(std::string_view json, std::string file)
    : object_(parsed(json, file)), file_(std::move(file)) {
  if (!object_->is_object()) throw InputError("{}: expected a JSON object", file_);
}

std::vector<Config> Config::listed_in(const fs::path& path) {
  const std::shared_ptr<const Json> list = parsed(read_text(path), path.string());
  if (!list->is_array() || !std::ranges::all_of(*list, &Json::is_object))
    throw InputError("{}: expected a list of JSON objects", path.string());
  std::vector<Config> items;
  for (const Json& item : *list)
    items.push_back(Config({list, &item}, path.string(), std::format("[{}].", items.size())));
  return items;
}

Config::Config(std::shared_ptr<const Json> object, std::string file, std::string prefix)
    : object_(std::move(object)), file_(std::move(file)), prefix_(std::move(prefix)) {}

Config Config::if_present(const fs::path& path) {
  return fs::exists(path) ? Config(path) : Config("{}", path.string());
}

const Config::Json* Config::find(std::string_view key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::vector<const Config::Json*> Config::list(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const Json*> items;
  for (const Json& item : *value) items.push_back(&item);
  return items;
}

bool Config::has(std::string_view key) const { return find(key) != nullptr; }

bool Config::is_empty(std::string_view key) const { return !has(key) || find(key)->empty(); }

bool Config::has_text(std::string_view key) const { return has(key) && find(key)->is_string(); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (auto item = object_->begin(); item != object_->end(); ++item) keys.push_back(item.key());
  return keys;
}

void Config::refuse(std::string_view key, std::string_view complaint) const {
  throw InputError("{}: {}", file_,
                   printable(std::format("{}{} {}", prefix_, key, complaint).substr(0, 400)));
}

double Config::number(std::string_view key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr) refuse(key, "is missing");
  if (!value->is_number()) refuse(key, "must be a number");
  return value->get<double>();
}

int Config::integer(std::string_view key, std::optional<int> fallback) const {
  const double value = number(key, fallback);
  if (value != std::floor(value) || std::abs(value) > std::numeric_limits<int>::max()) {
    refuse(key, "must be a whole number below 2^31");
  }
  return static_cast<int>(value);
}

bool Config::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "must be true or false");
  return value->get<bool>();
}

std::string Config::text(std::string_view key, std::optional<std::string_view> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return std::string(*fallback);
  if (value == nullptr) refuse(key, "is missing");
  if (!value->is_string()) refuse(key, "must be text");
  return value->get<std::string>();
}

std::vector<std::int64_t> Config::integers(std::string_view key) const {
  std::vector<std::int64_t> values;
  for (const Json* item : list(key)) {
    if (!item->is_number_integer()) refuse(key, "must hold whole numbers");
    values.push_back(item->get<std::int64_t>());
  }
  return values;
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> values;
  for (const Json* item : list(key)) {
    if (!item->is_string()) refuse(key, "must hold text");
    values.push_back(item->get<std::string>());
  }
  return values;
}

std::vector<std::string> Config::pairs(std::string_view key) const {
  std::vector<std::string> values;
  for (const Json* item : list(key)) {
    const bool pair =
        item->is_array() && item->size() == 2 && item->front().is_string() && item->back().is_string();
    if (!pair && !item->is_string()) refuse(key, "must hold pairs of texts");
    values.push_back(pair ? item->front().get<std::string>() + ' ' + item->back().get<std::string>()
                          : item->get<std::string>());
  }
  return values;
}

std::vector<Config> Config::sections(std::string_view key) const {
  std::vector<Config> sections;
  for (const Json* item : list(key)) {
    if (!item->is_object()) refuse(key, "must hold JSON objects");
    sections.push_back(Config({object_, item}, file_, std::format("{}{}.", prefix_, key)));
  }
  return sections;
}

Config Config::section(std::string_view key) const {
  const Json* value = find(key);
  if (value != nullptr && !value->is_object()) refuse(key, "must be a JSON object");
  auto object = value != nullptr ? std::shared_ptr<const Json>(object_, value)
                                 : std::make_shared<const Json>(Json::object());
  return {std::move(object), file_, std::format("{}{}.", prefix_, key)};
}

}  // namespace millrace::model
