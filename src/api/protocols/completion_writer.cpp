// OpenAI's /v1/completions and /v1/chat/completions: writing replies.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <format>

#include "api/protocols/protocols.h"
#include "text/utf8.h"

namespace millrace::api {
namespace {

constexpr float kLeastLogprob = -9999;  // JSON has no infinity.

// Appends a comma to `list` unless it is empty, so that it is ready for one more item.
std::string& next(std::string& list) { return list.empty() ? list : list += ','; }

std::string logprob_json(float logprob) {
  return std::format("{}", logprob > kLeastLogprob ? std::min(logprob, 0.0F) : kLeastLogprob);
}

// A token that is part of a character is written as OpenAI writes it: bytes:\xe2\x80.
std::string token_json(const std::string& bytes) {
  if (text::is_utf8(bytes)) return text::json_string(bytes);
  std::string spelled = "bytes:";
  for (const unsigned char byte : bytes) spelled += std::format("\\x{:02x}", byte);
  return text::json_string(spelled);
}

std::string chat_logprob_members(const std::string& bytes, float logprob) {
  std::string numbers;
  for (const unsigned char byte : bytes) next(numbers) += std::to_string(byte);
  return std::format(R"("token":{},"logprob":{},"bytes":[{}])", token_json(bytes), logprob_json(logprob),
                     numbers);
}

// This writer runs for every token of every stream, so it appends to a string that keeps its capacity, and
// builds no JSON values.
class CompletionWriter final : public ReplyWriter {
 public:
  CompletionWriter(const Request& request, const text::Tokenizer& tokenizer, bool chat, bool include_usage)
      : request_(request),
        tokenizer_(tokenizer),
        chat_(chat),
        include_usage_(include_usage),
        choices_(request.prompts.size() * request.choices_per_prompt) {
    const char* object = !chat            ? "text_completion"
                         : request.stream ? "chat.completion.chunk"
                                          : "chat.completion";
    opening_ = std::format(R"({}{{"id":"{}","object":"{}","created":{},"model":{},"choices":[)",
                           request.stream ? "data: " : "", request.id, object, std::time(nullptr),
                           text::json_string(request.model));
  }

  // A real token may also add no text, so a "keep_alive" member tells clients that time tokens that this
  // chunk is not a token.
  void keep_alive(std::string& out) override {
    const std::size_t start = out.size();
    write({}, out);
    out.insert(out.find('{', start) + 1, R"("keep_alive":true,)");
  }

  void write(const Update& update, std::string& out) override {
    out += request_.stream || update.choice == 0 ? std::string_view(opening_) : ",";
    out += R"({"index":)";
    out += std::to_string(update.choice);
    if (chat_) {
      write_message(update, out);
    } else {
      out += R"(,"text":")";
      text::append_escaped(out, update.delta.text);
      out += '"';
    }
    out += R"(,"logprobs":)";
    if (request_.sampling.logprobs < 0 || (request_.stream && update.tokens.empty())) {
      out += "null";
    } else {
      chat_ ? write_chat_logprobs(update, out) : write_logprobs(update, out);
    }
    out += R"(,"finish_reason":)";
    out += update.finish ? ending(*update.finish) : "null";
    out += !request_.stream ? "}" : include_usage_ ? "}],\"usage\":null}\n\n" : "}]}\n\n";
  }

  void end(const Usage& usage, std::string& out) override {
    const std::string counts = std::format(
        R"(],"usage":{{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},"prompt_tokens_details":{{"cached_tokens":{}}},)"
        R"("completion_tokens_details":{{"reasoning_tokens":{}}}}}}})",
        usage.prompt, usage.generated, usage.prompt + usage.generated, usage.cached, usage.reasoning);
    if (!request_.stream) {
      out += counts;
      return;
    }
    if (include_usage_) out += opening_ + counts + "\n\n";
    out += "data: [DONE]\n\n";
  }

 private:
  struct RequestProgress {
    bool begun = false;
    std::size_t characters = 0;
  };

  static std::string ending(const Finish& finish) {
    std::string names;
    for (const std::string& name : finish.route) next(names) += token_json(name);
    const char* reason = finish.is_cut_off()                       ? "length"
                         : finish.reason == Finish::Reason::kCalls ? "tool_calls"
                                                                   : "stop";
    return std::format(R"("{}","route":[{}])", reason, names);
  }

  void write_message(const Update& update, std::string& out) {
    const text::Delta& delta = update.delta;
    out += request_.stream ? R"(,"delta":{)" : R"(,"message":{)";
    if (!std::exchange(choices_[update.choice].begun, true)) out += R"("role":"assistant",)";
    if (!delta.reasoning.empty()) out += R"("reasoning_content":)" + text::json_string(delta.reasoning) + ",";
    if (delta.text.empty() && !delta.calls.empty()) {
      out += R"("content":null)";
    } else {
      out += R"("content":")";
      text::append_escaped(out, delta.text);
      out += '"';
    }
    std::string calls;
    for (const auto& [index, name, arguments] : delta.calls) {
      next(calls) += request_.stream ? std::format(R"({{"index":{},)", index) : "{";
      calls += name.empty() ? R"("function":{)"
                            : std::format(R"("id":"{}","type":"function","function":{{"name":{},)",
                                          random_id("call_"), text::json_string(name));
      calls += R"("arguments":)" + text::json_string(arguments) + "}}";
    }
    if (!calls.empty()) out += R"(,"tool_calls":[)" + calls + "]";
    out += '}';
  }

  [[nodiscard]] std::string spelling(Token token) const {
    return token < tokenizer_.size() ? tokenizer_.spelling(token) : "";
  }

  void write_chat_logprobs(const Update& update, std::string& out) const {
    out += R"({"content":[)";
    for (const sample::Choice& choice : update.tokens) {
      std::string alternatives;
      for (const auto& [token, logprob] : choice.alternatives)
        next(alternatives) += "{" + chat_logprob_members(spelling(token), logprob) + "}";
      out += std::format(R"({}{{{},"top_logprobs":[{}]}})", &choice == update.tokens.data() ? "" : ",",
                         chat_logprob_members(spelling(choice.token), choice.logprob), alternatives);
    }
    out += "]}";
  }

  void write_logprobs(const Update& update, std::string& out) {
    std::string tokens;
    std::string logprobs;
    std::string tops;
    std::string offsets;
    std::size_t& characters = choices_[update.choice].characters;
    for (const sample::Choice& choice : update.tokens) {
      const std::string own = token_json(spelling(choice.token));
      std::string alternatives;
      for (const auto& [token, logprob] : choice.alternatives)
        next(alternatives) += token_json(spelling(token)) + ":" + logprob_json(logprob);
      if (std::ranges::count(choice.alternatives, choice.token, &sample::Logprob::token) == 0)
        next(alternatives) += own + ":" + logprob_json(choice.logprob);
      const bool is_scored = !std::isnan(choice.logprob);
      next(tokens) += own;
      next(logprobs) += is_scored ? logprob_json(choice.logprob) : "null";
      next(tops) += is_scored ? "{" + alternatives + "}" : "null";
      next(offsets) += std::to_string(characters);
      if (choice.token < tokenizer_.size())
        characters += text::count_characters(tokenizer_.piece(choice.token));
    }
    out += std::format(R"({{"tokens":[{}],"token_logprobs":[{}],"top_logprobs":[{}],"text_offset":[{}]}})",
                       tokens, logprobs, tops, offsets);
  }

  const Request& request_;
  const text::Tokenizer& tokenizer_;
  bool chat_;
  bool include_usage_;
  std::vector<RequestProgress> choices_;
  std::string opening_;  // The JSON that opens the reply, or each chunk of a stream.
};

}  // namespace

std::unique_ptr<ReplyWriter> completion_writer(const Request& request, const text::Tokenizer& tokenizer,
                                               bool chat, bool include_usage) {
  return std::make_unique<CompletionWriter>(request, tokenizer, chat, include_usage);
}

std::string completion_error(const Refusal& refusal, bool in_stream) {
  const std::string body = dump_json({{"error", refusal.json()}});
  return in_stream ? "data: " + body + "\n\n" : body;
}

}  // namespace millrace::api
