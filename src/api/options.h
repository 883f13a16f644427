#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace millrace::api {

struct Limits {
  std::size_t body_bytes = 8'000'000;             // Past it: 413.
  std::size_t chat_bytes = 64'000'000;            // The same for a conversation, which may carry images,
  std::size_t file_bytes = 100'000'000;           // and for an upload.
  std::size_t buffered_body_bytes = 256'000'000;  // Of all requests not yet parsed. Past it: 429.
  std::size_t schema_bytes = 100'000;             // Of each JSON schema. Past it: 400.
  std::size_t tools_bytes = 1'000'000;            // Of all tools together. Past it: 400.
  std::size_t counted_tokens = 1'000'000;         // In a request that is only tokenized. Past it: 400.
  std::int64_t held_values = 500'000;    // Tokens and alternatives that wait for a reply's end. Past it: 400.
  std::size_t unread_bytes = 1'000'000;  // A stream whose client is this far behind is cancelled.
  int connections = 4096;                // Past it: 429, except on /health.
  int choices = 64;                      // `n` times the number of prompts. Past it: 400.
  double read_timeout_s = 60;            // For a whole request, and between requests.
  double write_timeout_s = 60;           // For a client that takes none of its reply.
  double silence_s = 20;                 // Before a stream is sent an empty event.
};

struct Options {
  [[nodiscard]] bool has_keys() const { return !api_key.empty() || !api_keys.empty(); }

  std::string host = "127.0.0.1";
  int port = 8080;                  // 0 takes any free port.
  std::string api_key;              // The server's own, which has no name.
  std::filesystem::path api_keys;   // A file of named keys; see keys.h.
  std::vector<std::string> admins;  // The named keys that may change the models and see everybody's usage.
  std::filesystem::path batches;    // The SQLite file of uploads and batches.
  std::filesystem::path usage;      // The SQLite file in which usage outlives the server. Empty for none.
  std::vector<std::string> cors_origins;
  std::filesystem::path tls_certificate;  // PEM; with tls_key it turns HTTPS on.
  std::filesystem::path tls_key;
  bool allow_unauthenticated = false;  // Lets `host` be other than loopback without a key.
  bool keep_alive = true;              // Empty events in a stream that has long been silent.
  Limits limits;
};

}  // namespace millrace::api
