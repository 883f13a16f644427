#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "bench/client.h"
#include "sim/traces.h"

namespace millrace::bench {

struct Load {
  std::string model;  // If empty, the first that the server lists.
  bool chat = false;  // Sends words to the chat route, not token ids to the completions route.
  int concurrency = 1;
  double requests_per_s = 0;  // If not 0, Poisson arrivals replace `concurrency`.
  int requests = 1;
  std::vector<plan::Lengths> lengths = {{64, 64}};  // Taken in order, and again from the top.
  double temperature = 0;
  double top_p = 1;
  int top_k = 0;  // Not sent if 0, since OpenAI's own API has none.
  std::uint64_t seed = 0;
};

// Only requests that returned exactly the tokens asked for count, in every figure.
struct Measurement {
  std::string model;
  double duration_s = 0;
  int completed = 0;
  std::int64_t prompt_tokens = 0;
  std::int64_t output_tokens = 0;
  std::vector<double> first_token_s;
  std::vector<double> token_gap_s;
  std::vector<double> request_s;
  std::map<std::string, int> failures;  // How often each message came.
};

Measurement run_load(Client& client, const Load& load);

Json summary_json(const Measurement& measurement);
std::string summary_text(const Measurement& measurement);

}  // namespace millrace::bench
