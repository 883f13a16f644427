#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace millrace {

inline constexpr int kMaxGroupMembers = 16;
inline constexpr int kMaxShareWeight = 1000;

// Half-open.
struct Interval {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

// One member's part of every layer that a group holds together.
struct GroupShare {
  std::vector<int> weights;  // Of all the members, the leader first. Empty where there is no group.
  int member = 0;

  [[nodiscard]] int members() const { return static_cast<int>(weights.size()); }
  [[nodiscard]] bool is_whole() const { return weights.empty(); }
  [[nodiscard]] bool is_valid(int most_members) const;
  // Every member gets at least one, so there must be enough.
  [[nodiscard]] Interval of(int units) const;
  bool operator==(const GroupShare&) const = default;
};

// How a group divides one tensor. Along `axis` it is `segments`, one after another, and each of those is
// `units` equal pieces.
struct Split {
  int axis = 0;
  int units = 1;
  std::vector<std::int64_t> segments;

  auto operator<=>(const Split&) const = default;
};

// What a member holds of such a tensor, along the axis.
struct Cutout {
  std::vector<Interval> pieces;
  // Quantized blocks cannot be cut, so it holds this much of its neighbours' too, and multiplies it by zeros.
  std::int64_t before = 0;
  std::int64_t after = 0;

  [[nodiscard]] std::int64_t size() const;
};

// `block` is how many values of a row the tensor's type stores together.
Cutout cutout_of(const Split& split, const GroupShare& share, std::int64_t block);

}  // namespace millrace
