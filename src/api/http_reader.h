#pragma once

#include <memory>
#include <optional>
#include <string>

#include "api/http.h"

namespace millrace::api {

// Reads one HTTP/1 request from bytes as they come, with Beast's parser. Touches no socket.
class HttpReader {
 public:
  explicit HttpReader(std::size_t max_body_bytes);
  ~HttpReader();

  // Each of these functions consumes the front of `input`, and returns whether its part of the request is
  // whole. Both throw Refusal.
  bool read_head(std::string& input);
  bool read_body(std::string& input);

  // The functions below may be called once the head is whole.
  [[nodiscard]] HttpHead head() const;
  [[nodiscard]] bool keep_alive() const;
  [[nodiscard]] bool takes_chunks() const;
  [[nodiscard]] bool awaits_continue() const;
  [[nodiscard]] bool complete() const;
  // Lowers the limit on the body's size. Throws Refusal if the stated length is past the new limit.
  void limit_body(std::size_t bytes);
  // The body's stated length, or else what has come of it so far.
  [[nodiscard]] std::size_t body_bytes() const;
  std::string take_body();

 private:
  struct Parser;

  bool put(std::string& input);
  [[noreturn]] void refuse_body() const;

  std::size_t max_body_bytes_;
  std::unique_ptr<Parser> parser_;
};

std::string_view status_text(int status);
// The pieces of a body in chunked transfer encoding.
std::string as_chunk(std::string_view bytes);
std::string last_chunk();

}  // namespace millrace::api
