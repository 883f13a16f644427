#pragma once

#include <string_view>

#include "grammar/automaton.h"

namespace millrace::grammar {

// Returns the set of texts in which a JSON schema's regular expression finds a match. Beyond ASCII,
// JavaScript gives \d, \w and \s other meanings than Python and Rust do, so the set holds only texts that
// match in all three. Throws InputError for a bad pattern, and for one that no automaton can follow.
Automaton matching(std::string_view pattern);

}  // namespace millrace::grammar
