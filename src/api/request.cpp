#include "api/request.h"

#include <nlohmann/json.hpp>

#include <array>
#include <climits>
#include <random>

#include "api/conversation.h"
#include "api/fields.h"
#include "api/http.h"
#include "base/error.h"
#include "base/text.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace millrace::api {
namespace {

constexpr std::size_t kMaxStops = 64;
constexpr std::size_t kMaxStopBytes = 256;
constexpr int kMaxLogprobs = 20;
constexpr int kDefaultCompletionTokens = 16;

// Parameters of OpenAI, vLLM and llama.cpp that would change the answer and that we lack, each with the value
// that changes nothing.
constexpr std::string_view kUnsupported = R"({
  "suffix": "", "functions": [], "function_call": "none", "audio": null, "modalities": ["text"],
  "prediction": null, "web_search_options": null, "reasoning_effort": null, "verbosity": "medium",
  "use_beam_search": false, "length_penalty": 1, "prompt_logprobs": null, "truncate_prompt_tokens": null,
  "include_stop_str_in_output": false, "skip_special_tokens": true, "bad_words": [], "allowed_token_ids": null,
  "logits_processors": null, "prompt_embeds": null, "guided_json": null, "guided_regex": null,
  "guided_choice": null, "guided_grammar": null, "structured_outputs": null, "chat_template": null,
  "documents": null, "add_generation_prompt": true, "continue_final_message": false, "add_special_tokens": null,
  "grammar": "", "json_schema": null, "n_predict": null, "lora": [], "samplers": null, "mirostat": 0,
  "typical_p": 1, "tfs_z": 1, "top_a": 0, "repeat_penalty": 1, "dry_multiplier": 0, "xtc_probability": 0,
  "dynatemp_range": 0, "top_n_sigma": -1, "no_repeat_ngram_size": 0, "num_beams": 1
})";

void refuse_unsupported(const Field& body, Endpoint endpoint) {
  static const Json neutral_values = parse_json(kUnsupported, "unsupported parameters");
  for (const auto& [name, neutral] : neutral_values.items()) {
    if (const Field field = body[name]; field && field.json() != neutral)
      field.refuse("is not supported, and would change the answer", "unsupported_parameter");
  }
  const auto other_endpoint =
      endpoint == Endpoint::kChat ? std::array{"prompt", "echo"} : std::array{"messages", "tools"};
  for (const char* name : other_endpoint) {
    if (body[name] && body[name].json() != false)
      body[name].refuse("belongs to the other completions route", "unsupported_parameter");
  }
}

std::uint64_t read_seed(const Field& seed) {
  thread_local std::random_device device;  // In a virtual machine, opening one takes tens of microseconds.
  if (!seed) return (std::uint64_t{device()} << 32) | device();
  if (!seed.json().is_number_integer()) seed.refuse("must be a whole number of 64 bits");
  return seed.json().get<std::uint64_t>();
}

int read_logprobs(const Field& body, Endpoint endpoint) {
  const Field wanted = body["logprobs"];
  const Field alternatives = body["top_logprobs"];
  if (endpoint == Endpoint::kCompletions && wanted && !wanted.json().is_boolean())
    return wanted.integer(0, 0, kMaxLogprobs);
  const int count = alternatives.integer(0, 0, kMaxLogprobs);
  if (count > 0 && !wanted.flag()) alternatives.refuse("needs 'logprobs' to be true");
  return wanted.flag() ? count : -1;
}

sample::Params read_sampling(const Field& body, Endpoint endpoint, int vocabulary) {
  sample::Params params{
      .temperature = body["temperature"].number(1, 0, 100),
      .top_p = body["top_p"].number(1, 0, 1),
      .top_k = std::max(0, body["top_k"].integer(0, -1, INT_MAX)),
      .min_p = body["min_p"].number(0, 0, 1),
      .presence_penalty = body["presence_penalty"].number(0, -2, 2),
      .frequency_penalty = body["frequency_penalty"].number(0, -2, 2),
      .repetition_penalty = body["repetition_penalty"].number(1, 0.01F, 100),
      .seed = read_seed(body["seed"]),
      .logprobs = read_logprobs(body, endpoint),
  };
  if (const Field biases = body["logit_bias"]) {
    for (const auto& [key, bias] : biases.object().items()) {
      const double id = parse_number(key).value_or(-1);
      if (id < 0 || id >= vocabulary || id != static_cast<Token>(id))
        biases.refuse(std::format("must have token ids from 0 to {} as its keys", vocabulary - 1));
      params.logit_bias.push_back({static_cast<Token>(id), biases[key].number(0, -100, 100)});
    }
  }
  return params;
}

std::vector<std::string> read_stops(const Field& stop) {
  std::vector<std::string> stops;
  for (const Field& item : stop&& stop.json().is_string() ? std::vector{stop} : stop.items(kMaxStops)) {
    if (item.text().size() > kMaxStopBytes)
      item.refuse(std::format("may be at most {} bytes long", kMaxStopBytes));
    stops.push_back(item.text());
  }
  return stops;
}

class Reader {
 public:
  Reader(const Field& body, const text::TextModel& text, const Options& options, int context_tokens)
      : body_(body),
        text_(text),
        tokenizer_(text.tokenizer()),
        options_(options),
        context_tokens_(context_tokens) {}

  Request read(Endpoint endpoint) {
    Request request{.endpoint = endpoint};
    request.choices_per_prompt = body_["n"].integer(1, 1, options_.limits.choices);
    request.sampling = read_sampling(body_, endpoint, tokenizer_.size());
    request.stream = body_["stream"].flag();
    request.include_usage = body_["stream_options"]["include_usage"].flag();
    request.stops = read_stops(body_["stop"]);

    const bool ignore_eos = body_["ignore_eos"].flag();
    if (!ignore_eos) request.stop_tokens = tokenizer_.stop_tokens();
    for (const Field& id : body_["stop_token_ids"].items(kMaxStops)) request.stop_tokens.push_back(token(id));
    if (body_["best_of"].integer(1, 1, INT_MAX) > request.choices_per_prompt)
      body_["best_of"].refuse("is not supported above 'n'", "unsupported_parameter");
    if (body_["min_tokens"].integer(0, 0, INT_MAX) > 0 && !ignore_eos)
      body_["min_tokens"].refuse("is supported only with 'ignore_eos'", "unsupported_parameter");

    text::ReplyShape shape = read_response_format(body_["response_format"], options_.limits);
    if (endpoint == Endpoint::kChat) {
      read_chat(request, shape, ignore_eos);
    } else {
      read_prompts(request);
    }
    if (shape.answer != text::ReplyShape::Answer::kText || !shape.tools.empty()) {
      if (ignore_eos)
        body_["ignore_eos"].refuse("cannot be combined with a response format or a forced tool call");
      request.shape = std::move(shape);
    }
    return request;
  }

 private:
  [[nodiscard]] Token token(const Field& id) const {
    if (!id) id.refuse("must be a token id");
    return id.integer(0, 0, tokenizer_.size() - 1);
  }

  [[noreturn]] void refuse_length(const Field& field, std::string_view size) const {
    field.refuse(
        std::format("is too long: this model's maximum context length is {} tokens, and the request needs {}",
                    context_tokens_, size),
        "context_length_exceeded");
  }

  [[nodiscard]] std::vector<Token> encode(const Field& field, std::string_view prompt,
                                          bool add_special) const {
    if (prompt.size() / tokenizer_.longest_token_bytes() > static_cast<std::size_t>(context_tokens_))
      refuse_length(field, "far more");
    return tokenizer_.encode(prompt, add_special);
  }

  [[nodiscard]] Prompt fit(const Field& field, std::vector<Token> tokens, int default_max_tokens) const {
    if (tokens.empty() && !tokenizer_.bos()) field.refuse("is empty");
    if (tokens.empty()) tokens.push_back(*tokenizer_.bos());
    const std::int64_t room = context_tokens_ - std::ssize(tokens);
    const int asked =
        body_["max_completion_tokens"].integer(body_["max_tokens"].integer(0, 1, INT_MAX), 1, INT_MAX);
    if (std::max(asked, 1) > room)
      refuse_length(field,
                    std::format("{} for the prompt and {} for the reply", tokens.size(), std::max(asked, 1)));
    return {std::move(tokens), asked > 0 ? asked : std::min(default_max_tokens, static_cast<int>(room))};
  }

  void read_prompts(Request& request) const {
    const Field all = body_["prompt"];
    if (all.json().is_array() && all.json().empty()) all.refuse("is empty");
    const bool several = all.json().is_array() && !all.json()[0].is_number();
    const bool echo = body_["echo"].flag();
    if (echo && request.sampling.logprobs >= 0)
      body_["echo"].refuse("cannot be combined with 'logprobs': prompts are not scored",
                           "unsupported_parameter");

    for (const Field& one :
         several ? all.items(options_.limits.choices / request.choices_per_prompt) : std::vector{all}) {
      std::vector<Token> tokens;
      std::string bytes;
      if (one.json().is_array()) {
        if (std::ssize(one.json()) > context_tokens_) refuse_length(one, std::to_string(one.json().size()));
        for (const Field& id : one.items(context_tokens_)) {
          tokens.push_back(token(id));
          if (echo) bytes += tokenizer_.piece(tokens.back());
        }
      } else {
        tokens = encode(one, one.text(), true);
        if (echo) bytes = one.text();
      }
      request.prompts.push_back(fit(one, std::move(tokens), kDefaultCompletionTokens));
      text::take_characters(bytes, request.prompts.back().echo, true);
    }
  }

  void read_chat(Request& request, text::ReplyShape& shape, bool ignore_eos) const {
    const text::ChatTemplate& chat = text_.chat();
    const std::string prompt = read_conversation(body_, chat, options_.limits, request, shape);
    request.prompts.push_back(fit(body_["messages"], encode(body_["messages"], prompt, false), INT_MAX));
    request.drop_leading_space = chat.format().reply_follows_space;
    if (ignore_eos || shape.answer != text::ReplyShape::Answer::kText) return;
    for (const std::string& stop : chat.format().stops) {
      const std::vector<Token> tokens = tokenizer_.encode(stop, false);
      if (tokens.size() == 1) request.stop_tokens.push_back(tokens[0]);
      request.stops.push_back(stop);
    }
  }

  const Field& body_;
  const text::TextModel& text_;
  const text::Tokenizer& tokenizer_;
  const Options& options_;
  int context_tokens_;
};

}  // namespace

Request parse_request(Endpoint endpoint, std::string_view body, const text::TextModel& text,
                      const Options& options, int context_tokens) {
  try {
    const Json json = parse_request_json(body, "The request body");
    const Field root(&json, "");
    if (const std::string model = root["model"].text_or(""); !model.empty() && model != options.model) {
      throw Refusal(
          404, "model_not_found",
          std::format("The model '{}' is not served here; '{}' is.", model.substr(0, 200), options.model),
          "model");
    }
    refuse_unsupported(root, endpoint);
    return Reader(root, text, options, context_tokens).read(endpoint);
  } catch (const InputError& error) {
    throw Refusal(400, "invalid_request", error.what());
  }
}

void compile_grammar(Request& request, const text::TextModel& text) {
  if (!request.shape) return;
  try {
    request.grammar.emplace(text.grammars().compile(*request.shape));
  } catch (const InputError& error) {
    Field(nullptr, request.shape->tools.empty() ? "response_format" : "tools")
        .refuse(std::format("is refused: {}", error.what()), "invalid_json_schema");
  }
}

}  // namespace millrace::api
