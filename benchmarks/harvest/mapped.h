#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <ctime>
#include <string>

#include "base/error.h"

namespace millrace::benchmark {

// A zeroed T in a file that the benchmark's processes share, for as long as they live.
template <typename T>
T& mapped(const std::string& path) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void* memory = ftruncate(file, sizeof(T)) == 0
                     ? mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
  if (memory == MAP_FAILED) throw Error("cannot map {}", path);
  close(file);
  return *static_cast<T*>(memory);
}

inline void sleep_until(double monotonic_s) {
  const timespec until{static_cast<time_t>(monotonic_s), static_cast<long>(std::fmod(monotonic_s, 1) * 1e9)};
  while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, nullptr) != 0) continue;
}

}  // namespace millrace::benchmark
