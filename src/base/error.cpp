#include "base/error.h"

#include <cstdio>
#include <cstdlib>

namespace millrace {

void invariant_broken(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "millrace: internal error at %s:%d: expected %s\n", file, line, condition);
  std::abort();
}

}  // namespace millrace
