#include "api/http.h"

#include <nlohmann/json.hpp>

#include "base/text.h"

namespace millrace::api {

std::string HttpHead::parameter(std::string_view name) const {
  for (const std::string_view pair : split(query, '&')) {
    if (!pair.starts_with(std::string(name) + '=')) continue;
    std::string value(pair.substr(name.size() + 1));
    std::ranges::replace(value, '+', ' ');
    return percent_decoded(value);
  }
  return {};
}

Json Refusal::json() const {
  const char* type = status == 401   ? "authentication_error"
                     : status == 403 ? "permission_error"
                     : status == 429 ? "rate_limit_error"
                     : status >= 500 ? "server_error"
                                     : "invalid_request_error";
  return {
      {"message", what()}, {"type", type}, {"param", param.empty() ? Json() : Json(param)}, {"code", code}};
}

}  // namespace millrace::api
