#include "text/schema.h"

#include <nlohmann/json.hpp>

#include <array>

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

void prepare(Json& schema, const std::string& path) {
  if (!schema.is_object()) return;
  check_keywords(schema, path);

  // A discriminator makes the branches exclude each other, which XGrammar cannot see through references.
  if (schema.contains("discriminator") && schema.contains("oneOf")) {
    Json branches = std::move(schema["oneOf"]);
    schema.erase("oneOf");
    schema["anyOf"] = std::move(branches);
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
