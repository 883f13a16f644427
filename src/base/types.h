#pragma once

#include <cstdint>

namespace millrace {

using Token = std::int32_t;

// Half-open: {0, 8} is layers 0 to 7.
struct LayerRange {
  int begin = 0;
  int end = 0;

  [[nodiscard]] int size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] bool contains(int layer) const { return begin <= layer && layer < end; }
  bool operator==(const LayerRange&) const = default;
};

// The unit in which the scheduler counts KV memory: this many tokens, in every layer that a stage holds.
inline constexpr int kKvBlockTokens = 16;

// For std::visit.
template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};

}  // namespace millrace
