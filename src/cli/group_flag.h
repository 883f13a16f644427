#pragma once

#include <map>
#include <string>

#include "base/text.h"
#include "cli/program.h"
#include "tune/tune.h"

namespace millrace::cli {

inline void add_group_flag(CLI::App& command, int& group_size) {
  const auto read = [&group_size](const std::string& typed) {
    std::map<std::string, int> sizes = {{"auto", tune::kAnyGroups}, {"off", tune::kNoGroups}};
    for (int size = 1; size <= kMaxGroupMembers; ++size) sizes[std::to_string(size)] = size;
    if (!sizes.contains(lower(typed)))
      throw CLI::ValidationError("--tensor-parallel",
                                 std::format("takes auto, off or a number from 1 to {}", kMaxGroupMembers));
    group_size = sizes[lower(typed)];
  };
  command
      .add_option_function<std::string>(
          "--tensor-parallel", read,
          "Share each layer within groups of machines: where it pays (auto), never, or N to a group")
      ->type_name("auto|off|N");
}

}  // namespace millrace::cli
