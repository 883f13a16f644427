#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "grammar/automaton.h"

// The texts of the numbers and strings that a schema's keywords allow.
namespace millrace::grammar {

// Without an exponent, which is how bounded numbers are written.
std::string plain_decimal(const Json& number);
const Automaton& plain_numbers(bool integers);
const Automaton& all_numbers();

// Both are to be taken in common with plain_numbers().
Automaton numbers_beyond(const Json& bound, bool above, bool exclusive);
Automaton multiples_of(int factor);

// Empty for a format that is only a note to the reader.
std::optional<Automaton> strings_in_format(const std::string& format);

}  // namespace millrace::grammar
