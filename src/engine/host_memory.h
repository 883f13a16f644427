#pragma once

#include <cstddef>
#include <cstdint>

namespace millrace::engine {

// Zeroed memory that becomes resident only as it is touched, in huge pages where the system has them.
class HostMemory {
 public:
  explicit HostMemory(std::size_t bytes);  // Throws Error.
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory();

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  std::size_t bytes_;
};

void prefer_huge_pages(void* start, std::size_t bytes);

// Lowers both figures to what the system has available and this process's control group allows.
void limit_to_available(std::uint64_t& free_bytes, std::uint64_t& total_bytes);

}  // namespace millrace::engine
