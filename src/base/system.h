#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace millrace {

std::string_view version();

// Empty if the variable is unset or blank.
std::optional<std::string> environment(const char* name);

std::filesystem::path home_directory();
std::string host_name();

// The physical cores that this process may run on. A second thread on one core slows vector kernels down.
int usable_cores();

// Seconds on a clock that never goes back and is the same in every process of this host.
double monotonic_seconds();

// Gives the system back the memory that this process has freed, which the allocator would otherwise keep.
void release_freed_memory();

// Another of Millrace's programs, which are installed side by side. Throws Error if it is missing.
std::filesystem::path sibling_program(std::string_view name);

}  // namespace millrace
