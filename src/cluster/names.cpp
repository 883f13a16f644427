#include "cluster/names.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace millrace::cluster {

std::string plain_name(std::string_view name) {
  std::string plain = lower(name);
  std::erase_if(plain, [](char c) { return c == ' ' || c == '-' || c == '_'; });
  return plain;
}

std::optional<fs::path> find_entry(const fs::path& folder, std::string_view name) {
  std::optional<fs::path> found;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder.empty() ? "." : folder, unreadable)) {
    const std::string entry_name = entry.path().filename().string();
    if (entry_name == name) return entry.path();
    if (plain_name(entry_name) == plain_name(name)) found = entry.path();
  }
  return found;
}

void require_known(std::string_view name, const std::vector<std::string>& known, std::string_view kind,
                   std::string_view place) {
  if (std::ranges::any_of(known, [&](const std::string& other) { return other == name; })) return;
  const std::string_view shown = name.substr(0, 100);
  throw InputError("{}: unknown {} \"{}\"; did you mean \"{}\"?", place, kind, printable(shown),
                   printable(nearest(shown, known)));
}

}  // namespace millrace::cluster
