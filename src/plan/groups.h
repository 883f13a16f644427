#pragma once

#include <string>
#include <vector>

#include "plan/layout.h"

// Tensor parallelism. To the searches and the simulator a group is one machine, which has its leader's place
// in the cluster and its links; the other members can hold nothing.
namespace millrace::plan {

struct Plan;

struct Group {
  std::vector<int> machines;  // The members' indices, in rising order. The first member leads.
  std::vector<int> shares;

  bool operator==(const Group&) const = default;
};
using Groups = std::vector<Group>;

Groups groups_in(const Layout& layout);  // Returns the groups of two or more machines.
// Returns the reason why `groups` cannot be formed, or an empty string if they can.
std::string objection_to(const Problem& problem, const Groups& groups);

// with_groups() and leaders_only() turn each group into one machine, as the searches and the simulator
// expect.
Problem with_groups(Problem problem, const Groups& groups);
Layout leaders_only(Layout layout, const Groups& groups);
Plan leaders_only(Plan plan);
// Turns a plan in which each group is one machine into a plan with a node for every member.
void spread_over_members(const Problem& problem, const Groups& groups, Plan& plan);

// Returns the ways to form groups that are worth a search. With a `size`, groups have that many members where
// links allow, whatever they gain. With 0, each group is faster for one stream than any of its members.
std::vector<Groups> propose_groups(const Problem& problem, int size);
// Explains why propose_groups() returns nothing.
std::string why_no_groups(const Problem& problem, int size);

}  // namespace millrace::plan
