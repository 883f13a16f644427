#pragma once

#include <string>

#include "base/text.h"
#include "cli/program.h"
#include "tune/tune.h"

namespace millrace::cli {

inline void add_group_flag(CLI::App& command, int& group_size) {
  const auto number = [](const std::string& typed) {
    if (lower(typed) == "auto") return std::to_string(tune::kAnyGroups);
    if (lower(typed) == "off") return std::to_string(tune::kNoGroups);
    for (int size = 1; size <= kMaxGroupMembers; ++size) {
      if (typed == std::to_string(size)) return typed;
    }
    throw CLI::ValidationError(std::format("takes auto, off or a number from 1 to {}", kMaxGroupMembers));
  };
  command
      .add_option("--tensor-parallel", group_size,
                  "Share each layer within groups of machines: where it pays (auto), never, or N to a group")
      ->transform(number)
      ->type_name("auto|off|N");
}

}  // namespace millrace::cli
