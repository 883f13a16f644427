#pragma once

#include <string>
#include <string_view>

namespace millrace::api {

std::string to_base64(std::string_view bytes);
std::string from_base64(std::string_view text);  // It stops at the first character that is no part of base64.

}  // namespace millrace::api
