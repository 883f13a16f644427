#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "base/files.h"

namespace millrace::wire {

// Where `serve` keeps a token that it made.
fs::path token_file();

// Returns $MILLRACE_TOKEN, or else the token in token_file(), if either exists. Throws InputError if the
// token has fewer than 16 characters.
std::optional<std::string> find_token();
// Like find_token(), but also throws InputError if there is no token.
std::string require_token();
// Makes a token and keeps it in token_file(), which only this user can read.
std::string create_token();

// The pre-shared key of every link. Argon2id makes guessing a weak token from a captured handshake costly.
using Key = std::array<unsigned char, 32>;
Key stretch(const std::string& token);

std::uint64_t random_id();

}  // namespace millrace::wire
