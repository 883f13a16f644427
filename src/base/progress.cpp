#include "base/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/log.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace {

Progress::Progress(std::string label)
    : label_(std::move(label)),
      terminal_(isatty(STDERR_FILENO) != 0),
      next_s_(monotonic_seconds() + (terminal_ ? 0.3 : 5)) {}

Progress::~Progress() {
  if (drawn_) std::fputs("\r\033[K", stderr);
}

void Progress::update(double share_done, std::string_view detail) {
  const double now_s = monotonic_seconds();
  if (now_s < next_s_) return;
  next_s_ = now_s + (terminal_ ? 0.1 : 5);
  share_done = share_done > 0 ? std::min(share_done, 1.0) : 0;
  if (!terminal_) return log::info("{}: {:.0f}% {}", label_, 100 * share_done, detail);
  const std::string bar(static_cast<std::size_t>(24 * share_done), '#');
  const std::string line = std::format("{} [{:<24}] {:3.0f}% {}", label_, bar, 100 * share_done, detail);
  std::fprintf(stderr, "\r%s\033[K", printable(line).c_str());
  drawn_ = true;
}

}  // namespace millrace
