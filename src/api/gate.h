#pragma once

#include "api/http.h"
#include "api/options.h"

namespace millrace::api {

// Throws Refusal unless the request carries an API key, where there are any, and was not made by a web page
// of a site that --cors-origin does not name. Gives the key's name.
std::string check_access(const HttpHead& head, const Options& options);

// Adding a model reads the server's files and fills its disk. Throws Refusal unless that key may.
void check_admin(const std::string& key_name, const Options& options);

// Whether a browser is asking for a named origin's permission to send a request, which it does without the
// key.
bool is_allowed_preflight(const HttpHead& head, const Options& options);
// Whole lines; none unless the request comes from a named origin.
std::string cors_headers(const HttpHead& head, const Options& options);

}  // namespace millrace::api
