#pragma once

#include <string_view>

#include "grammar/automaton.h"

namespace millrace::grammar {

// The texts in which a JSON schema's regular expression finds a match. JavaScript gives \d, \w and \s other
// meanings beyond ASCII than Python and Rust do; there it holds what suits them all. Throws InputError for a
// bad pattern, and for one that no automaton can follow.
Automaton matching(std::string_view pattern);

}  // namespace millrace::grammar
