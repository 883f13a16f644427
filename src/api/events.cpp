#include "api/events.h"

#include <random>

#include "base/random.h"

namespace millrace::api {

std::string random_id(std::string_view prefix) {
  constexpr std::string_view kAlphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  constexpr int kLength = 24;
  thread_local Random random((std::uint64_t{std::random_device()()} << 32) | std::random_device()());
  std::string id(prefix);
  for (int i = 0; i < kLength; ++i) id += kAlphabet[random.below(kAlphabet.size())];
  return id;
}

}  // namespace millrace::api
