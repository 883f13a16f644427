#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "grammar/automaton.h"

// The texts of the numbers and strings that a schema's keywords allow.
namespace millrace::grammar {

// Writes a number without an exponent, which is how bounded numbers are written.
std::string plain_decimal(const Json& number);
const Automaton& plain_numbers(bool integers);
const Automaton& all_numbers();

// The results of these two functions must be intersected with plain_numbers().
Automaton numbers_beyond(const Json& bound, bool above, bool exclusive);
Automaton multiples_of(int factor);

// Returns the strings of a JSON schema's "format", or nothing for a format that is only an annotation.
std::optional<Automaton> strings_in_format(const std::string& format);

}  // namespace millrace::grammar
