#include "api/http.h"

#include <format>

#include "text/utf8.h"

namespace millrace::api {

std::string Refusal::json() const {
  const char* type = status == 401   ? "authentication_error"
                     : status == 403 ? "permission_error"
                     : status == 429 ? "rate_limit_error"
                     : status >= 500 ? "server_error"
                                     : "invalid_request_error";
  std::string bytes = what();  // May quote the request, cut in the middle of a character.
  std::string message;
  text::take_characters(bytes, message, true);
  return std::format(R"({{"error":{{"message":{},"type":"{}","param":{},"code":"{}"}}}})",
                     text::json_string(message), type, param.empty() ? "null" : text::json_string(param),
                     code);
}

}  // namespace millrace::api
