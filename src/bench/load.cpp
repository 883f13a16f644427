#include "bench/load.h"

#include <nlohmann/json.hpp>

#include <array>
#include <cmath>

#include "base/error.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/system.h"

namespace millrace::bench {
namespace {

using plan::Lengths;

// These ids are printable ASCII in byte-level and SentencePiece vocabularies alike.
constexpr int kFirstToken = 36;
constexpr int kTokenChoices = 54;
// Each of these words is one token in every vocabulary in common use.
constexpr std::array kWords = {"the", "of",  "and", "to",  "in",  "is",  "it",  "for", "on",  "as",  "at",
                               "be",  "by",  "or",  "we",  "an",  "so",  "if",  "up",  "out", "one", "all",
                               "new", "day", "way", "man", "old", "see", "use", "now", "two", "can"};

std::string request_body(const Load& load, const std::string& model, Lengths lengths, Random& random) {
  std::string prompt;
  for (int i = 0; i < lengths.prompt_tokens; ++i) {
    if (i > 0) prompt += load.chat ? ' ' : ',';
    prompt += load.chat ? kWords[random.below(kWords.size())]
                        : std::to_string(kFirstToken + random.below(kTokenChoices));
  }
  prompt = load.chat ? R"("messages":[{"role":"user","content":")" + prompt + R"("}])"
                     : R"("prompt":[)" + prompt + "]";
  if (load.top_k > 0) prompt += std::format(R"(,"top_k":{})", load.top_k);
  return std::format(
      R"({{"model":{},{},"max_tokens":{},"temperature":{},"top_p":{},"ignore_eos":true,"stream":true,)"
      R"("stream_options":{{"include_usage":true}}}})",
      dump_json(model), prompt, lengths.output_tokens, load.temperature, load.top_p);
}

// One request's stream. Quotes inside JSON strings are escaped, so searching for a quoted key finds only
// keys, and a chunk is parsed only if it has the usage or an error.
struct Watch {
  Lengths asked;
  double sent_s = monotonic_seconds();
  std::vector<double> arrivals_s;
  std::optional<Lengths> reported;

  void read(std::string_view event) {
    const double now_s = monotonic_seconds();
    const auto has = [&](std::string_view key) { return event.find(key) != std::string_view::npos; };
    if (has(R"("error":)"))
      throw Error("the stream failed: {}", error_message(parse_json(event, "an event")));
    if (has(R"("completion_tokens")")) {
      const Json usage = parse_json(event, "an event").value("usage", Json());
      if (usage.is_object())
        reported = {usage.value("prompt_tokens", 0), usage.value("completion_tokens", 0)};
    }
    const bool textless =
        has(R"("text":"")") || has(R"("content":"")") || has(R"("content":null)") || has(R"("delta":{})");
    // A chunk that only opens or closes the reply is no token.
    if (has(R"("keep_alive":true)")) return;
    if (has(R"("index")") && !(textless && (has(R"("role")") || has(R"("finish_reason":")"))))
      arrivals_s.push_back(now_s);
  }

  [[nodiscard]] std::string miscount() const {
    if (!reported) return "the server reported no usage, so its tokens cannot be counted";
    if (reported->output_tokens != asked.output_tokens)
      return "a reply had another number of tokens than was asked for: the server may not honour ignore_eos";
    return {};
  }

  void record(Measurement& total) const {
    const double now_s = monotonic_seconds();
    ++total.completed;
    total.prompt_tokens += reported->prompt_tokens;
    total.output_tokens += reported->output_tokens;
    total.request_s.push_back(now_s - sent_s);
    total.first_token_s.push_back((arrivals_s.empty() ? now_s : arrivals_s[0]) - sent_s);
    for (std::size_t i = 1; i < arrivals_s.size(); ++i)
      total.token_gap_s.push_back(arrivals_s[i] - arrivals_s[i - 1]);
  }
};

}  // namespace

Measurement run_load(Client& client, const Load& load) {
  Measurement total{.model = load.model.empty() ? client.first_model() : load.model};
  Random random(load.seed);
  Progress progress("Sending requests");
  const auto send = [&](Lengths lengths) {
    std::string body = request_body(load, total.model, lengths, random);
    const auto watch = std::make_shared<Watch>(Watch{lengths});
    const auto end = [watch, &total](const std::string& error) {
      const std::string problem = error.empty() ? watch->miscount() : error;
      if (problem.empty()) return watch->record(total);
      ++total.failures[problem];
    };
    client.start(load.chat ? "/v1/chat/completions" : "/v1/completions", std::move(body),
                 {[watch](std::string_view event) { watch->read(event); }, end});
  };

  const bool paced = load.requests_per_s > 0;
  const double start_s = monotonic_seconds();
  double next_s = start_s;
  for (int sent = 0; sent < load.requests || client.open_streams() > 0;) {
    while (sent < load.requests &&
           (paced ? monotonic_seconds() >= next_s : client.open_streams() < load.concurrency)) {
      send(load.lengths[sent++ % load.lengths.size()]);
      if (paced) next_s -= std::log1p(-random.uniform()) / load.requests_per_s;
    }
    client.poll(paced && sent < load.requests ? next_s - monotonic_seconds() : 1);
    progress.update(static_cast<double>(sent - client.open_streams()) / load.requests);
  }
  total.duration_s = monotonic_seconds() - start_s;
  return total;
}

}  // namespace millrace::bench
