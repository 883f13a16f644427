#pragma once

#include "grammar/rules.h"
#include "grammar/schema.h"

// Rules for the list of an object's members, or of a call's arguments.
namespace millrace::grammar {

// One member, with what sets it apart from the one before.
struct Member {
  Item as_first;
  Item as_later;
  bool is_required = false;
};

// The declared members in their order, and then any number of `other`.
Item members_in_order(Rules& rules, const std::vector<Member>& declared, const Member& other,
                      Schema::Bounds count);

// The same in any order. A grammar must then have a rule for each set of members that may have been written,
// so this gives nothing for an object that requires more than eight, or once the grammar is large.
std::optional<Item> members_in_any_order(Rules& rules, const std::vector<Member>& declared,
                                         const Member& other);

}  // namespace millrace::grammar
