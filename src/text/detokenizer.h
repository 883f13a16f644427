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

  // Both functions append what is now certain to `text`. Once stopped() is true, they add nothing.
  void push(std::string_view piece, std::string& text);
  void finish(std::string& text);

  [[nodiscard]] bool stopped() const { return !stop_.empty(); }
  // Returns the stop string that ended the text, if any.
  [[nodiscard]] const std::string& stop() const { return stop_; }

 private:
  void release(std::string& text, bool last);

  std::vector<std::string> stops_;
  bool drop_leading_space_;
  std::string stop_;
  std::string unfinished_;
  std::string held_;
};

}  // namespace millrace::text
