#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace millrace::api {

struct ApiKey {
  std::string name;
  std::string secret;
};

// Reads a file with a line "NAME KEY" for each user; blank lines and lines that start with # are skipped.
// Throws InputError, whose message never quotes a key.
std::vector<ApiKey> read_api_keys(const fs::path& path);

}  // namespace millrace::api
