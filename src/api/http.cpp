#include "api/http.h"

#include <nlohmann/json.hpp>

namespace millrace::api {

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
