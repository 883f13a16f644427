#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace millrace::report {

// One HTML file that loads nothing else and draws `document`:
//   {"title": "...", "subtitle": "...", "sections": [{"kind": "bars", "title": "...", "note": "...", ...}]}
// The top of pictures.js lists the kinds and their keys. Every string in the document is shown as text.
std::string page(const Json& document);

// The script and style of the drawing library, for a page that redraws as data arrives by calling
// millrace.draw(element, section).
std::string_view script();
std::string_view style();

}  // namespace millrace::report
