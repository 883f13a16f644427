#pragma once

#include <cstdint>

namespace millrace::engine {

// Lowers both figures to what the system has available and this process's control group allows.
void limit_to_available(std::uint64_t& free_bytes, std::uint64_t& total_bytes);

}  // namespace millrace::engine
