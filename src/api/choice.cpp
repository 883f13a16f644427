#include "api/choice.h"

#include <algorithm>
#include <format>
#include <random>

#include "base/random.h"
#include "text/utf8.h"

namespace millrace::api {
namespace {

constexpr float kLeastLogprob = -9999;  // JSON has no infinity.

// `list`, ready for one more item.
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

}  // namespace

std::string random_id(int length) {
  constexpr std::string_view kAlphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  thread_local Random random((std::uint64_t{std::random_device()()} << 32) | std::random_device()());
  std::string id(length, ' ');
  for (char& c : id) c = kAlphabet[random.below(kAlphabet.size())];
  return id;
}

ChoiceWriter::ChoiceWriter(const Request& request, const text::Tokenizer& tokenizer, int index,
                           std::string echo)
    : request_(request),
      tokenizer_(tokenizer),
      index_(index),
      detokenizer_(request.stops, request.drop_leading_space),
      text_(std::move(echo)) {
  if (!request.tool_names.empty()) parser_.emplace(request.tool_syntax, request.tool_names);
}

void ChoiceWriter::add(const sample::Choice& choice) {
  if (request_.sampling.logprobs >= 0) add_logprobs(choice);
  detokenizer_.push(tokenizer_.piece(choice.token), parser_ ? fresh_ : text_);
  if (parser_) separate_calls(false);
}

void ChoiceWriter::separate_calls(bool last) {
  if (had_last_call()) return;
  std::vector<text::ToolCall> calls;
  parser_->push(fresh_, text_, calls);
  if (last) parser_->finish(text_);
  fresh_.clear();
  for (const text::ToolCall& call : calls) {
    if (had_last_call()) break;
    // Mistral's templates take back only ids of nine letters and digits.
    const std::string id = request_.tool_syntax.listed ? random_id(9) : "call_" + random_id(24);
    next(calls_) +=
        std::format(R"({{{}"id":"{}","type":"function","function":{{"name":{},"arguments":{}}}}})",
                    request_.stream ? std::format(R"("index":{},)", calls_made_) : "", id,
                    text::json_string(call.name), text::json_string(call.arguments));
    ++calls_made_;
  }
}

void ChoiceWriter::add_logprobs(const sample::Choice& choice) {
  const bool chat = request_.endpoint == Endpoint::kChat;
  std::string alternatives;
  for (const auto& [token, logprob] : choice.alternatives) {
    const std::string bytes = tokenizer_.spelling(std::clamp(token, 0, tokenizer_.size() - 1));
    next(alternatives) += chat ? "{" + chat_logprob_members(bytes, logprob) + "}"
                               : token_json(bytes) + ":" + logprob_json(logprob);
  }
  const std::string bytes = tokenizer_.spelling(choice.token);
  if (chat) {
    next(tokens_) += std::format(R"({{{},"top_logprobs":[{}]}})", chat_logprob_members(bytes, choice.logprob),
                                 alternatives);
    return;
  }
  if (std::ranges::find(choice.alternatives, choice.token, &sample::Logprob::token) ==
      choice.alternatives.end())
    next(alternatives) += token_json(bytes) + ":" + logprob_json(choice.logprob);
  next(tokens_) += token_json(bytes);
  next(token_logprobs_) += logprob_json(choice.logprob);
  next(top_logprobs_) += "{" + alternatives + "}";
  next(offsets_) += std::to_string(characters_);
  characters_ += text::count_characters(tokenizer_.piece(choice.token));
}

void ChoiceWriter::finish(bool out_of_tokens, const std::vector<std::string>& route) {
  detokenizer_.finish(parser_ ? fresh_ : text_);
  if (parser_) separate_calls(true);
  std::string names;
  for (const std::string& name : route) next(names) += token_json(name);
  const char* reason = out_of_tokens && !complete() ? "length" : calls_made_ > 0 ? "tool_calls" : "stop";
  ending_ = std::format(R"("{}","route":[{}])", reason, names);
}

void ChoiceWriter::write(std::string& json) {
  json += R"({"index":)";
  json += std::to_string(index_);
  if (request_.endpoint == Endpoint::kChat) {
    write_message(json);
  } else {
    json += R"(,"text":")";
    text::append_escaped(json, text_);
    json += '"';
  }
  json += R"(,"logprobs":)";
  write_logprobs(json);
  json += R"(,"finish_reason":)";
  json += ending_.empty() ? std::string_view("null") : ending_;
  json += '}';
  written_ = true;
  for (std::string* part : {&text_, &calls_, &tokens_, &token_logprobs_, &top_logprobs_, &offsets_})
    part->clear();
}

void ChoiceWriter::write_message(std::string& json) {
  json += request_.stream ? R"(,"delta":{)" : R"(,"message":{)";
  if (!written_) json += R"("role":"assistant",)";
  if (text_.empty() && !calls_.empty()) {
    json += R"("content":null)";
  } else {
    json += R"("content":")";
    text::append_escaped(json, text_);
    json += '"';
  }
  if (!calls_.empty()) json += R"(,"tool_calls":[)" + calls_ + "]";
  json += '}';
}

void ChoiceWriter::write_logprobs(std::string& json) {
  if (request_.sampling.logprobs < 0 || (request_.stream && tokens_.empty())) {
    json += "null";
  } else if (request_.endpoint == Endpoint::kChat) {
    json += R"({"content":[)" + tokens_ + "]}";
  } else {
    json += std::format(R"({{"tokens":[{}],"token_logprobs":[{}],"top_logprobs":[{}],"text_offset":[{}]}})",
                        tokens_, token_logprobs_, top_logprobs_, offsets_);
  }
}

}  // namespace millrace::api
