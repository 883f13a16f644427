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

// Each of these words is one token in every vocabulary in common use.
constexpr std::array kWords = {"the", "of",  "and", "to",  "in",  "is",  "it",  "for", "on",  "as",  "at",
                               "be",  "by",  "or",  "we",  "an",  "so",  "if",  "up",  "out", "one", "all",
                               "new", "day", "way", "man", "old", "see", "use", "now", "two", "can"};

std::string request_body(const Load& load, const std::string& model, std::span<const Token> tokens,
                         int output_tokens) {
  std::string prompt;
  for (const Token token : tokens) {
    if (!prompt.empty()) prompt += load.chat ? ' ' : ',';
    prompt += load.chat ? kWords[token % kWords.size()] : std::to_string(token);
  }
  prompt = load.chat ? R"("messages":[{"role":"user","content":")" + prompt + R"("}])"
                     : R"("prompt":[)" + prompt + "]";
  if (load.top_k > 0) prompt += std::format(R"(,"top_k":{})", load.top_k);
  return std::format(
      R"({{"model":{},{},"max_tokens":{},"temperature":{},"top_p":{},"ignore_eos":true,"stream":true,)"
      R"("stream_options":{{"include_usage":true}}}})",
      dump_json(model), prompt, output_tokens, load.temperature, load.top_p);
}

// One request's stream. Quotes inside JSON strings are escaped, so searching for a quoted key finds only
// keys, and a chunk is parsed only if it has the usage or an error.
struct Watch {
  Lengths asked;
  double sent_s = monotonic_seconds();
  std::vector<double> arrivals_s;
  std::optional<Lengths> reported;
  int cached_tokens = 0;

  void read(std::string_view event) {
    const double now_s = monotonic_seconds();
    const auto has = [&](std::string_view key) { return event.find(key) != std::string_view::npos; };
    if (has(R"("error":)"))
      throw Error("the stream failed: {}", error_message(parse_json(event, "an event")));
    if (has(R"("completion_tokens")")) {
      const Json usage = parse_json(event, "an event").value("usage", Json());
      if (usage.is_object())
        reported = {usage.value("prompt_tokens", 0), usage.value("completion_tokens", 0)};
      if (const Json::json_pointer cached("/prompt_tokens_details/cached_tokens");
          usage.contains(cached) && usage[cached].is_number())
        cached_tokens = usage[cached];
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
    total.cached_tokens += cached_tokens;
    total.request_s.push_back(now_s - sent_s);
    total.first_token_s.push_back((arrivals_s.empty() ? now_s : arrivals_s[0]) - sent_s);
    for (std::size_t i = 1; i < arrivals_s.size(); ++i)
      total.token_gap_s.push_back(arrivals_s[i] - arrivals_s[i - 1]);
  }
};

// Starts one request, and adds its outcome to `total` before it calls `then`.
void send(Client& client, const Load& load, Measurement& total, std::span<const Token> prompt,
          int output_tokens, const std::function<void()>& then = {}) {
  std::string body = request_body(load, total.model, prompt, output_tokens);
  const auto watch = std::make_shared<Watch>(Watch{{static_cast<int>(prompt.size()), output_tokens}});
  const auto end = [watch, &total, then](const std::string& error) {
    if (const std::string problem = error.empty() ? watch->miscount() : error; problem.empty()) {
      watch->record(total);
    } else {
      ++total.failures[problem];
    }
    if (then) then();
  };
  client.start(load.chat ? "/v1/chat/completions" : "/v1/completions", std::move(body),
               {[watch](std::string_view event) { watch->read(event); }, end});
}

void send_requests(Client& client, const Load& load, Measurement& total, Progress& progress) {
  Random random(load.seed);
  const bool paced = load.requests_per_s > 0;
  double next_s = monotonic_seconds();
  for (int sent = 0; sent < load.requests || client.open_streams() > 0;) {
    while (sent < load.requests &&
           (paced ? monotonic_seconds() >= next_s : client.open_streams() < load.concurrency)) {
      const Lengths lengths = load.lengths[sent++ % load.lengths.size()];
      std::vector<Token> prompt(lengths.prompt_tokens);
      std::ranges::generate(prompt, [&] { return sim::random_token(random); });
      send(client, load, total, prompt, lengths.output_tokens);
      if (paced) next_s -= std::log1p(-random.uniform()) / load.requests_per_s;
    }
    client.poll(paced && sent < load.requests ? next_s - monotonic_seconds() : 1);
    progress.update(static_cast<double>(sent - client.open_streams()) / load.requests);
  }
}

void replay(Client& client, const Load& load, Measurement& total, Progress& progress) {
  sim::Agents agents(load.replay, load.seed);
  const auto now_s = [start_s = monotonic_seconds()] { return monotonic_seconds() - start_s; };
  const auto turns = static_cast<double>(load.replay.turns());
  total.new_tokens = load.replay.new_tokens();
  for (int sent = 0; agents.next_due_s() || client.open_streams() > 0;) {
    for (; agents.next_due_s().value_or(INFINITY) <= now_s(); ++sent) {
      const sim::Agents::Request request = agents.take();
      send(client, load, total, request.prompt, request.lengths.output_tokens,
           [&, conversation = request.conversation] { agents.end(conversation, now_s()); });
    }
    client.poll(agents.next_due_s().value_or(INFINITY) - now_s());
    progress.update((sent - client.open_streams()) / turns);
  }
}

}  // namespace

Measurement run_load(Client& client, const Load& load) {
  Measurement total{.model = load.model.empty() ? client.first_model() : load.model};
  Progress progress("Sending requests");
  const double start_s = monotonic_seconds();
  (load.replay.conversations.empty() ? send_requests : replay)(client, load, total, progress);
  total.duration_s = monotonic_seconds() - start_s;
  return total;
}

}  // namespace millrace::bench
