#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "wire/address.h"

namespace millrace::coordinator {

// The result of one check by `millrace doctor`.
struct Finding {
  bool ok = false;
  std::string subject;  // token, coordinator, version, model, link or cluster
  std::string detail;
};

// Checks a cluster from this machine, without joining it. `model`, if given, is a GGUF to compare with the
// cluster's.
std::vector<Finding> examine(const wire::Address& coordinator, const fs::path& model);

}  // namespace millrace::coordinator
