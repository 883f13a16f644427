#pragma once

#include <string>
#include <string_view>

namespace millrace {

// Shows long work on standard error: a bar on a terminal, otherwise a log line every few seconds.
// Work that ends quickly shows nothing.
class Progress {
 public:
  explicit Progress(std::string label);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void update(double share_done, std::string_view detail = {});

 private:
  std::string label_;
  bool terminal_;
  bool drawn_ = false;
  double next_s_;
};

}  // namespace millrace
