#pragma once

#include <vector>

#include "import/download.h"
#include "import/http.h"

// Reads what the hub says of a repository and of a file.
namespace millrace::import {

// Names from the user and from the hub become paths under the cache, which they must not leave.
bool stays_inside(std::string_view path);

struct HubListing {
  std::string commit;
  std::vector<std::string> files;  // Only the files whose names pass stays_inside().
};

// Throws InputError naming `url`.
HubListing read_listing(std::string_view body, const std::string& url);

// Whether `head` is the hub's answer for a large file, which the hub describes itself before redirecting to
// its storage.
bool describes_large_file(const HttpResponse& head);
// Sets the file's size and hash. Throws Error if the answer has no size.
void read_file_head(HttpResponse head, RemoteFile& file);

}  // namespace millrace::import
