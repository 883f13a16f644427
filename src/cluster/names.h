#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

// Matching names as people type them.
namespace millrace::cluster {

// Returns `name` in lower case, without spaces, dashes and underscores, so that "RTX 4090" and "rtx-4090" are
// one name.
std::string plain_name(std::string_view name);

// The file or folder in `folder` whose plain name is that of `name`.
std::optional<fs::path> find_entry(const fs::path& folder, std::string_view name);

// Throws InputError, suggesting the nearest, unless `name` is one of `known`. `kind` says what it names.
void require_known(std::string_view name, const std::vector<std::string>& known, std::string_view kind,
                   std::string_view place);

}  // namespace millrace::cluster
