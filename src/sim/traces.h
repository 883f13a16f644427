#pragma once

#include <vector>

#include "base/files.h"
#include "plan/problem.h"

// Recorded load. The readers throw InputError naming the file, the line and the cause.
namespace millrace::sim {

using plan::Lengths;

inline constexpr int kMaxRequestTokens = 10'000'000;
inline constexpr double kArrivalIntervalS = 3;

// Reads one request from each row, in columns such as input_tokens and output_tokens, or Azure's
// ContextTokens and GeneratedTokens.
std::vector<Lengths> read_lengths(const fs::path& path);

// One request of a conversation.
struct Turn {
  double pause_s = 0;  // The wait between the previous reply and this request.
  Lengths lengths;
  int kept_tokens = 0;  // How much of the prompt's start equals the previous prompt.

  [[nodiscard]] int new_tokens() const { return lengths.prompt_tokens - kept_tokens; }
};
using Conversation = std::vector<Turn>;

// Reads one turn from each row, in the columns conversation, pause_s, prompt_tokens, kept_tokens and
// output_tokens. Every length is divided by `scale`.
std::vector<Conversation> read_conversations(const fs::path& path, double scale);

// Reads the number of requests in each interval, either from a `requests` column or by counting the rows
// under Azure's TIMESTAMP column.
std::vector<double> read_arrivals(const fs::path& path);

// The means that the planner works with. `lengths` must not be empty.
plan::Workload workload_of(const std::vector<Lengths>& lengths);

}  // namespace millrace::sim
