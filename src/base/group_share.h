#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace millrace {

inline constexpr int kMaxGroupMembers = 16;
inline constexpr int kMaxShareWeight = 1000;

// A half-open range: it includes `begin` but not `end`.
struct Interval {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

// One member's part of every layer that a group holds together.
struct GroupShare {
  // The relative shares of all the members, the leader's first. Empty where there is no group.
  std::vector<int> weights;
  int member = 0;

  [[nodiscard]] int members() const { return static_cast<int>(weights.size()); }
  [[nodiscard]] bool is_whole() const { return weights.empty(); }
  [[nodiscard]] bool is_valid(int most_members) const;
  // This member's range among `units` equal pieces. Every member gets at least one piece, so there must be as
  // many pieces as members.
  [[nodiscard]] Interval of(int units) const;
  bool operator==(const GroupShare&) const = default;
};

// How a group divides one tensor. Along `axis` the tensor consists of `segments`, one after another, and each
// segment is `units` equal pieces.
struct Split {
  int axis = 0;
  int units = 1;
  std::vector<std::int64_t> segments;

  auto operator<=>(const Split&) const = default;
};

// What one member holds of a split tensor, along the split's axis.
struct Shard {
  std::vector<Interval> pieces;
  // Quantized blocks cannot be cut, so the member also holds this many of its neighbours' values on each
  // side, and multiplies them by zeros.
  std::int64_t before = 0;
  std::int64_t after = 0;

  [[nodiscard]] std::int64_t size() const;
};

// `block` is how many values of a row the tensor's type stores together.
Shard shard_of(const Split& split, const GroupShare& share, std::int64_t block);

}  // namespace millrace
