#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "base/types.h"

namespace millrace {

inline constexpr int kShortlistTokens = 128;

// The likeliest tokens of one row, in any order. They are nearly always enough to choose from.
struct Shortlist {
  std::span<const Token> tokens;
  std::span<const float> logits;
  float temperature = 1;
  float share = 0;  // These tokens' share of the whole row's probability at `temperature`.
};

// One row of logits. A GPU sends only a shortlist, and keeps the rest until it is asked for.
class Logits {
 public:
  explicit Logits(std::span<float> whole) : whole_(whole) {}
  Logits(Shortlist shortlist, std::function<std::span<float>()> fetch)
      : shortlist_(shortlist), fetch_(std::move(fetch)) {}

  [[nodiscard]] const std::optional<Shortlist>& shortlist() const { return shortlist_; }
  // Returns the whole row, which the caller may overwrite.
  [[nodiscard]] std::span<float> whole() const { return fetch_ ? fetch_() : whole_; }

 private:
  std::span<float> whole_;
  std::optional<Shortlist> shortlist_;
  std::function<std::span<float>()> fetch_;
};

}  // namespace millrace
