#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "bench/client.h"
#include "sim/agents.h"

namespace millrace::bench {

// The requests that the load generator sends, and the rate at which it sends them.
struct Load {
  std::string model;  // If this is empty, the first model that the server lists is used.
  bool chat = false;  // Sends words to the chat route, not token ids to the completions route.
  int concurrency = 1;
  double requests_per_s = 0;  // If not 0, Poisson arrivals replace `concurrency`.
  int requests = 1;
  // Prompt and output lengths, which requests take in order, starting over after the last.
  std::vector<plan::Lengths> lengths = {{64, 64}};
  sim::Replay replay;  // If it has conversations, they take the place of the four settings above.
  double temperature = 0;
  double top_p = 1;
  int top_k = 0;  // A top_k of 0 is not sent, since OpenAI's own API has no such parameter.
  std::uint64_t seed = 0;
};

// The results of a load test. Its figures count only requests that returned exactly as many tokens as they
// asked for.
struct Measurement {
  std::string model;
  double duration_s = 0;
  int completed = 0;
  std::int64_t prompt_tokens = 0;
  std::int64_t output_tokens = 0;
  std::int64_t cached_tokens = 0;          // The prompt tokens that the server says it did not compute.
  std::optional<std::int64_t> new_tokens;  // In a replay, those that a perfect cache would leave to compute.
  std::vector<double> first_token_s;
  std::vector<double> token_gap_s;
  std::vector<double> request_s;
  std::map<std::string, int> failures;  // The number of failures with each error message.
};

Measurement run_load(Client& client, const Load& load);

Json summary_json(const Measurement& measurement);
std::string summary_text(const Measurement& measurement);

}  // namespace millrace::bench
