#include "api/keys.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "base/error.h"

namespace millrace::api {

std::vector<ApiKey> read_api_keys(const fs::path& path) {
  std::vector<ApiKey> keys;
  std::map<std::string, int> lines;  // The line number of each secret.
  std::istringstream file(read_text(path, 1'000'000));
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    for (std::size_t at = 0; (at = line.find("\u00a0", at)) != std::string::npos;) line.replace(at, 2, "  ");
    ApiKey key;
    std::string rest;
    std::istringstream(line) >> key.name >> key.secret >> rest;
    if (key.name.empty() || key.name.starts_with('#')) continue;
    if (key.secret.empty() || key.secret.starts_with('#') || !(rest.empty() || rest.starts_with('#')))
      throw InputError("{}, line {}: a line must hold a name and a key, with a space between them",
                       path.string(), number);
    if (std::ranges::any_of(key.secret, [](unsigned char c) { return std::isgraph(c) == 0; }))
      throw InputError("{}, line {}: a key may hold only visible ASCII characters", path.string(), number);
    if (const auto [earlier, is_new] = lines.emplace(key.secret, number); !is_new)
      throw InputError("{}, line {}: the key is the same as on line {}", path.string(), number,
                       earlier->second);
    keys.push_back(std::move(key));
  }
  return keys;
}

}  // namespace millrace::api
