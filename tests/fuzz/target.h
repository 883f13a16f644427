#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

// Each *_fuzz.cpp defines these two; driver.cpp hands them to libFuzzer.
namespace millrace::fuzz {

// Sound inputs to start from. feed() must take each without an exception, or the run would prove little.
std::vector<std::string> seeds();

// May throw Error. Any other exception is a finding.
void feed(std::string_view bytes);

// Writes a file in this process's own folder, which is removed at exit.
fs::path scratch_file(const fs::path& name, std::string_view bytes);

}  // namespace millrace::fuzz
