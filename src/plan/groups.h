#pragma once

#include <string>
#include <vector>

#include "plan/layout.h"

// Tensor parallelism. To the searches and the simulator a group is one machine, which has its leader's place
// in the cluster and its links; the other members can hold nothing.
namespace millrace::plan {

struct Plan;

struct Group {
  std::vector<int> machines;  // Rising. The first leads.
  std::vector<int> shares;

  bool operator==(const Group&) const = default;
};
using Groups = std::vector<Group>;

Groups groups_in(const Layout& layout);  // Those of two or more.
// Why they cannot be groups. Empty if they can.
std::string objection_to(const Problem& problem, const Groups& groups);

// These give what the searches and the simulator take,
Problem with_groups(Problem problem, const Groups& groups);
Layout leaders_only(Layout layout, const Groups& groups);
Plan leaders_only(Plan plan);
// and this turns the plan that they make into one with a node for every member.
void spread_over_members(const Problem& problem, const Groups& groups, Plan& plan);

// The ways to form groups that are worth a search. With a `size`, they have that many members where links
// allow, whatever they gain. With 0, each is faster for one stream than any of its members.
std::vector<Groups> propose_groups(const Problem& problem, int size);
// Why that proposes none.
std::string why_no_groups(const Problem& problem, int size);

}  // namespace millrace::plan
