#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace millrace::text {

// Turns the bytes of successive tokens into text that is safe to send. It holds back an unfinished character
// and anything that may begin a stop string; the stop string and what follows it are never given out.
class Detokenizer {
 public:
  explicit Detokenizer(std::vector<std::string> stops = {}, bool drop_leading_space = false);

  // Both append what is now certain to `text`. After stopped() they add nothing.
  void push(std::string_view piece, std::string& text);
  void finish(std::string& text);

  [[nodiscard]] bool stopped() const { return stopped_; }

 private:
  void release(std::string& text, bool last);

  std::vector<std::string> stops_;
  bool drop_leading_space_;
  bool stopped_ = false;
  std::string unfinished_;
  std::string held_;
};

// The length of the longest end of `text` that is a proper beginning of `marker`.
std::size_t partial_match(std::string_view text, std::string_view marker);

}  // namespace millrace::text
