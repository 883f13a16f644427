#pragma once

#include <string_view>

#include "text/jinja/value.h"

// Python's operators. Each throws InputError where Python would raise.
namespace millrace::text::jinja {

// Arithmetic, `~`, comparisons and `in`.
Value apply_operator(std::string_view symbol, const Value& left, const Value& right);

// `object[key]` and `object.key`; undefined if there is none.
Value subscript(const Value& object, const Value& key);
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace millrace::text::jinja
