#pragma once

#include <array>
#include <string_view>

#include "base/json.h"

// Reading the keywords of a JSON schema.
namespace millrace::grammar {

inline constexpr std::array kTypes = {"null", "boolean", "integer", "number", "string", "array", "object"};

// Returns a member of `part` without copying it, or a JSON null if there is none.
const Json& member(const Json& part, std::string_view keyword);
bool is_whole(const Json& number);
// The keyword that lists the schemas of an array's first items, which older drafts call "items".
const char* tuple_keyword(const Json& part);
// What a $ref points to inside `root`, or null.
const Json* find_reference(const Json& root, const Json& reference);

}  // namespace millrace::grammar
