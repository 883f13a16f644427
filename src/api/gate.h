#pragma once

#include "api/http.h"
#include "api/options.h"

namespace millrace::api {

// Throws Refusal unless the request carries the API key, where there is one, and was not made by a web page
// of another site.
void check_access(const HttpHead& head, const Options& options);

}  // namespace millrace::api
