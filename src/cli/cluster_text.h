#pragma once

#include <string>

#include "base/json.h"

// What a running server says of itself, laid out for a terminal.
namespace millrace::cli {

std::string cluster_text(const Json& cluster);     // Takes the body of /cluster.
std::string models_table(const Json& models);      // Takes the "models" list of /cluster.
std::string requests_table(const Json& requests);  // Takes the list in /requests.

}  // namespace millrace::cli
