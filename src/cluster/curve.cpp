#include <algorithm>

#include "cluster/profile.h"

namespace millrace::cluster {

Curve::Curve(std::vector<Point> points) : points_(std::move(points)) {
  std::erase_if(points_, [](const Point& point) { return point.tokens <= 0; });
  std::ranges::stable_sort(points_, {}, &Point::tokens);
  const auto repeats = std::ranges::unique(points_, {}, &Point::tokens);
  points_.erase(repeats.begin(), repeats.end());
}

double Curve::at(double tokens) const {
  if (points_.empty() || tokens <= 0) return 0;
  const auto above = std::ranges::lower_bound(points_, tokens, {}, &Point::tokens);
  if (above == points_.end()) return points_.back().seconds * tokens / points_.back().tokens;
  const Point below = above == points_.begin() ? Point{} : *(above - 1);
  return below.seconds +
         (above->seconds - below.seconds) * (tokens - below.tokens) / (above->tokens - below.tokens);
}

Curve Curve::monotone() const {
  if (points_.empty()) return {};
  std::vector<Point> points = points_;
  for (std::size_t i = 1; i < points.size(); ++i) {
    points[i].seconds = std::max(points[i].seconds, points[i - 1].seconds);
  }
  if (points.front().tokens > 1) points.push_back({1, points.front().seconds});
  return Curve(std::move(points));
}

}  // namespace millrace::cluster
