#pragma once

#include <cstddef>
#include <string>

namespace pretend {

// Each comes from the environment variable PRETEND_GPU_<NAME>.
struct Settings {
  bool follows_cuda;  // RULES is "cuda" or "vulkan".
  int count;
  std::size_t bytes;  // Of each device.
  // It computes nothing, and takes as long as an H100 might. What is read from it is made up.
  bool hollow;
  double repeats;   // The share of a hollow device's rows of logits whose likeliest token is the same one.
  int stall;        // This launch, counted from 1, takes 100 ms longer, as a kernel's first use can.
  std::string log;  // A file, to which each launch adds a line of JSON.
};

const Settings& settings();

}  // namespace pretend
