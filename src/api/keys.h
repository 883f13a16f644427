#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace millrace::api {

struct ApiKey {
  std::string name;
  std::string secret;
};

// A line "NAME KEY" for each user; blank lines and those that start with # are passed over. Throws
// InputError, which never quotes a key.
std::vector<ApiKey> read_api_keys(const fs::path& path);

}  // namespace millrace::api
