#include "text/schema.h"

#include <nlohmann/json.hpp>

#include <array>
#include <optional>

#include "base/error.h"

namespace millrace::text {
namespace {

constexpr std::array kUnsupported = {"not",      "if",           "dependentRequired", "dependentSchemas",
                                     "contains", "dependencies", "$dynamicRef",       "$recursiveRef"};
// XGrammar reads one of these and none of its neighbours.
constexpr std::array kExclusive = {"$ref", "const", "enum", "anyOf", "oneOf", "allOf"};
constexpr std::array kNeedType = {"minimum",      "maximum",   "exclusiveMinimum", "exclusiveMaximum",
                                  "multipleOf",   "minLength", "maxLength",        "pattern",
                                  "minItems",     "maxItems",  "required",         "minProperties",
                                  "maxProperties"};
constexpr std::array kCounts = {"minLength", "maxLength",     "minItems",
                                "maxItems",  "minProperties", "maxProperties"};
constexpr std::array kSchemaMaps = {"properties", "patternProperties", "$defs", "definitions"};
constexpr std::array kSchemaLists = {"anyOf", "oneOf", "allOf", "prefixItems"};
constexpr std::array kSchemas = {"items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems",
                                 "propertyNames"};
constexpr double kMaxCount = 100'000;
constexpr std::size_t kMaxPatternBytes = 1000;
constexpr std::size_t kMaxProperties = 500;  // Optional ones take time that grows with their square.

template <typename Keywords>
const char* first_present(const Json& schema, const Keywords& keywords) {
  for (const char* keyword : keywords) {
    if (schema.contains(keyword)) return keyword;
  }
  return nullptr;
}

void check_keywords(const Json& schema, const std::string& path) {
  if (const char* keyword = first_present(schema, kUnsupported))
    throw InputError("{}: the keyword '{}' cannot be enforced", path, keyword);
  if (schema.contains("uniqueItems") && schema["uniqueItems"] == true)
    throw InputError("{}: the keyword 'uniqueItems' cannot be enforced", path);
  for (const char* keyword : kCounts) {
    if (schema.contains(keyword) && schema[keyword].is_number() && schema[keyword].get<double>() > kMaxCount)
      throw InputError("{}: '{}' may be at most {:.0f}", path, keyword, kMaxCount);
  }
  if (schema.contains("pattern") && dump_json(schema["pattern"]).size() > kMaxPatternBytes)
    throw InputError("{}: 'pattern' may be at most {} bytes long", path, kMaxPatternBytes);

  if (schema.contains("properties") && schema["properties"].size() > kMaxProperties)
    throw InputError("{}: an object may have at most {} properties", path, kMaxProperties);

  const char* limit = first_present(schema, kNeedType);
  if (const char* exclusive = first_present(schema, kExclusive)) {
    if (limit == nullptr) limit = first_present(schema, std::array{"properties", "items", "prefixItems"});
    if (limit != nullptr) throw InputError("{}: '{}' cannot be enforced beside '{}'", path, limit, exclusive);
  } else if (limit != nullptr && !schema.contains("type") && !schema.contains("properties")) {
    throw InputError("{}: '{}' needs a 'type' beside it", path, limit);
  }
}

// XGrammar's own formats allow the year 0, the 31st of February and a 61st second, which parsers refuse.
std::optional<std::string> exact_pattern(const Json& format) {
  const std::string year = R"((000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d\d\d))";
  const std::string day =
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string fours = "(0[48]|[2468][048]|[13579][26])";
  std::string date = std::format(R"(({0}-{1}|(\d\d{2}|{2}00)-02-29))", year, day, fours);
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  std::string time = minute + R"(:[0-5]\d(\.\d{1,6})?(Z|[+-])" + minute + ")";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "T" + time;
  return std::nullopt;
}

void prepare(Json& schema, const std::string& path) {
  if (!schema.is_object()) return;
  check_keywords(schema, path);

  // A discriminator makes the branches exclude each other, which XGrammar cannot see through references.
  if (schema.contains("discriminator") && schema.contains("oneOf")) {
    Json branches = std::move(schema["oneOf"]);
    schema.erase("oneOf");
    schema["anyOf"] = std::move(branches);
  }
  if (schema.contains("format")) {
    const auto pattern = exact_pattern(schema["format"]);
    if (pattern && !schema.contains("pattern")) schema["pattern"] = "^" + *pattern + "$";
    if (schema.contains("pattern")) schema.erase("format");  // Given both, XGrammar would follow the format.
  }
  // XGrammar writes only the properties that are described.
  for (const Json& name : schema.value("required", Json::array())) {
    if (!name.is_string()) throw InputError("{}: 'required' must list names", path);
    const Json others = schema.value("additionalProperties", Json(true));
    Json& properties = schema["properties"];
    if (!properties.is_null() && !properties.is_object())
      throw InputError("{}: 'properties' must be an object", path);
    properties.emplace(name.get<std::string>(), Json(others));
  }

  for (const auto& keywords : {kSchemaMaps, kSchemaLists}) {
    for (const char* keyword : keywords) {
      if (!schema.contains(keyword)) continue;
      for (const auto& [key, inner] : schema[keyword].items())
        prepare(inner, std::format("{}/{}/{}", path, keyword, key));
    }
  }
  for (const char* keyword : kSchemas) {
    if (schema.contains(keyword)) prepare(schema[keyword], std::format("{}/{}", path, keyword));
  }
}

}  // namespace

Json enforceable_schema(Json schema) {
  if (!schema.is_object()) throw InputError("a JSON schema must be an object");
  prepare(schema, "#");
  return schema;
}

}  // namespace millrace::text
