#include <unistd.h>

#include <cstdint>
#include <fstream>

#include "base/error.h"
#include "base/system.h"
#include "target.h"

namespace millrace::fuzz {
namespace {

struct Scratch {
  fs::path path = fs::temp_directory_path() / std::format("millrace-fuzz-{}", getpid());
  ~Scratch() { fs::remove_all(path); }
};

}  // namespace

fs::path scratch_file(const fs::path& name, std::string_view bytes) {
  static const Scratch kScratch;
  fs::path path = kScratch.path / name;
  fs::create_directories(path.parent_path());
  fs::remove(path);  // Emptying a file instead makes some file systems flush it.
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

}  // namespace millrace::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  using namespace millrace;
  const auto corpus = environment("MILLRACE_FUZZ_CORPUS");
  int number = 0;
  for (const std::string& seed : fuzz::seeds()) {
    fuzz::feed(seed);
    if (corpus) write_file(fs::path(*corpus) / std::format("seed-{}", ++number), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    millrace::fuzz::feed({reinterpret_cast<const char*>(data), size});
  } catch (const millrace::Error&) {
    return 0;  // A refusal is the right answer to most inputs.
  }
  return 0;
}
