#include "text/detokenizer.h"

#include <algorithm>

#include "text/utf8.h"

namespace millrace::text {

namespace {

// Returns the length of the longest suffix of `text` that is a proper prefix of `marker`.
std::size_t partial_match(std::string_view text, std::string_view marker) {
  for (std::size_t length = std::min(text.size(), marker.size()); length > 0; --length) {
    if (length < marker.size() && text.ends_with(marker.substr(0, length))) return length;
  }
  return 0;
}

}  // namespace

Detokenizer::Detokenizer(std::vector<std::string> stops, bool drop_leading_space)
    : stops_(std::move(stops)), drop_leading_space_(drop_leading_space) {
  std::erase(stops_, "");
}

void Detokenizer::push(std::string_view piece, std::string& text) {
  if (drop_leading_space_ && !piece.empty()) {
    if (piece.front() == ' ') piece.remove_prefix(1);
    drop_leading_space_ = false;
  }
  unfinished_ += piece;
  release(text, false);
}

void Detokenizer::finish(std::string& text) { release(text, true); }

void Detokenizer::release(std::string& text, bool last) {
  if (stopped()) return;
  take_characters(unfinished_, held_, last);
  std::size_t stop_at = std::string::npos;
  std::size_t doubtful = 0;
  for (const std::string& stop : stops_) {
    if (const std::size_t place = held_.find(stop); place < stop_at) {
      stop_at = place;
      stop_ = stop;
    }
    if (!last) doubtful = std::max(doubtful, partial_match(held_, stop));
  }
  const std::size_t certain = stopped() ? stop_at : held_.size() - doubtful;
  text.append(held_, 0, certain);
  held_.erase(0, certain);
}

}  // namespace millrace::text
