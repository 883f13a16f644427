#pragma once

#include "base/json.h"

namespace millrace::text {

// A JSON schema in the form that XGrammar enforces whole. Throws InputError naming a keyword that it would
// pass over in silence, or a size that would take too long to compile.
Json enforceable_schema(Json schema);

}  // namespace millrace::text
