#pragma once

#include "grammar/rules.h"
#include "grammar/schema.h"

// Rules for the list of an object's members, or of a call's arguments.
namespace millrace::grammar {

// The rules for one member: as the first of its list, and as a later one with its separator.
struct Member {
  Item as_first;
  Item as_later;
  bool is_required = false;
};

// Returns a rule for the declared members in their order, followed by any number of `other`.
Item members_in_order(Rules& rules, const std::vector<Member>& declared, const Member& other,
                      Schema::Bounds count);

// Returns a rule for the declared members and any number of `other`, in any order. That takes a rule for each
// set of members that may have been written, so the result is empty for an object that requires more than
// eight members, or once the grammar is large.
std::optional<Item> members_in_any_order(Rules& rules, const std::vector<Member>& declared,
                                         const Member& other);

}  // namespace millrace::grammar
