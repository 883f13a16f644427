#pragma once

#include <string_view>

#include "text/jinja/value.h"

// The part of Jinja's and Python's libraries that chat templates use. An unknown name throws InputError.
namespace millrace::text::jinja {

using Builtin = Value (*)(const Value& self, const Arguments& arguments);

Builtin find_filter(std::string_view name);
Builtin find_test(std::string_view name);
Builtin find_method(std::string_view name);

// range, namespace, dict, and transformers' raise_exception and strftime_now.
const Dict& global_functions();

}  // namespace millrace::text::jinja
