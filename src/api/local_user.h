#pragma once

#include <sys/types.h>

#include <optional>

namespace millrace::api {

// The user whose process holds the other end of a connected TCP socket. Empty if that end is on another
// machine or has been closed, and on systems other than Linux.
std::optional<uid_t> user_at_other_end(int socket);

}  // namespace millrace::api
