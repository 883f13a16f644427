#include "grammar/members.h"

#include <algorithm>

namespace millrace::grammar {
namespace {

constexpr std::size_t kMostRequiredInAnyOrder = 8;
constexpr std::size_t kMostMembersKeptUnique = 6;
constexpr std::size_t kMostRulesForAnyOrder = 20'000;

}  // namespace

Item members_in_order(Rules& rules, const std::vector<Member>& declared, const Member& other,
                      Schema::Bounds count) {
  // rest[n] is what may follow once n members are written. Counting stops where nothing depends on it.
  const int top = count.most == kUnbounded ? std::max(1, count.least) : count.most;
  const auto one_more = [&](const Member& member, int written,
                            const std::vector<Item>& then) -> Alternatives {
    if (written == count.most) return {};
    return {{written > 0 ? member.as_later : member.as_first, then[std::min(written + 1, top)]}};
  };
  std::vector<Item> rest;
  for (int written = 0; written <= top; ++written) rest.push_back(rules.reserve());
  for (int written = top; written >= 0; --written) {
    Alternatives alternatives = one_more(other, written, rest);
    if (written >= count.least) alternatives.emplace_back();
    rules.define(rest[written], std::move(alternatives));
  }
  for (auto member = declared.rbegin(); member != declared.rend(); ++member) {
    for (int written = 0; written <= std::min<std::ptrdiff_t>(top, declared.rend() - member - 1); ++written) {
      Alternatives alternatives = one_more(*member, written, rest);
      if (!member->is_required) alternatives.push_back({rest[written]});
      rest[written] = rules.add(std::move(alternatives));
    }
  }
  return rest[0];
}

std::optional<Item> members_in_any_order(Rules& rules, const std::vector<Member>& declared,
                                         const Member& other) {
  // The grammar remembers which of the counted members have been written. The others may come at any time.
  std::vector<Member> counted;
  Alternatives first_uncounted{{other.as_first}};
  Alternatives later_uncounted{{other.as_later}};
  std::size_t required = 0;
  for (const Member& member : declared) {
    if (member.is_required && rules.is_dead(member.as_first)) return rules.add({});
    if (member.is_required || declared.size() <= kMostMembersKeptUnique) {
      if (counted.size() == kMostRequiredInAnyOrder) return std::nullopt;
      required |= std::size_t{member.is_required} << counted.size();
      counted.push_back(member);
    } else {
      first_uncounted.push_back({member.as_first});
      later_uncounted.push_back({member.as_later});
    }
  }
  if (rules.size() > kMostRulesForAnyOrder) return std::nullopt;
  const Member uncounted{rules.add(std::move(first_uncounted)), rules.add(std::move(later_uncounted))};

  // rest[set] is what may follow once the members whose bits are in that set are written.
  std::vector<Item> rest(std::size_t{1} << counted.size());
  std::ranges::generate(rest, [&] { return rules.reserve(); });
  const auto what_follows = [&](std::size_t written, Item Member::* form) {
    Alternatives alternatives{{uncounted.*form, rest[written]}};
    for (std::size_t i = 0; i < counted.size(); ++i) {
      const std::size_t bit = std::size_t{1} << i;
      if ((written & bit) == 0) alternatives.push_back({counted[i].*form, rest[written | bit]});
    }
    if ((written & required) == required) alternatives.emplace_back();
    return alternatives;
  };
  for (std::size_t written = 0; written < rest.size(); ++written)
    rules.define(rest[written], what_follows(written, &Member::as_later));
  return rules.add(what_follows(0, &Member::as_first));
}

}  // namespace millrace::grammar
