#pragma once

#include <string>

#include "api/fields.h"

// A client repeats its whole history with every request, so to refuse any part of it would end the
// conversation for good. Whatever the model cannot read therefore becomes a short note.
namespace millrace::api {

// The text of a message or a result in any of the protocols: a string, or a list of parts.
std::string read_content(const Field& content);
std::string read_part(const Field& part);
std::string note_for(std::string_view type);

// Adds a part to a text, on a line of its own.
void append_line(std::string& text, const std::string& part);

}  // namespace millrace::api
