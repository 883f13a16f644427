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

  // Each consumes the front of `input` and says whether its part is whole. Throws Refusal.
  bool read_head(std::string& input);
  bool read_body(std::string& input);

  // Once the head is whole:
  [[nodiscard]] HttpHead head() const;
  [[nodiscard]] bool keep_alive() const;
  [[nodiscard]] bool takes_chunks() const;
  [[nodiscard]] bool awaits_continue() const;
  [[nodiscard]] bool complete() const;
  // Lowers the limit. Throws Refusal if the stated length is past it.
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

}  // namespace millrace::api
