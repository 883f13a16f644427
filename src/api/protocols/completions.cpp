// OpenAI's /v1/completions and /v1/chat/completions: reading requests.
#include <nlohmann/json.hpp>

#include <climits>

#include "api/content.h"
#include "api/protocols/protocols.h"
#include "text/utf8.h"

namespace millrace::api {
namespace {

constexpr int kDefaultCompletionTokens = 16;

// Parameters of OpenAI, vLLM and llama.cpp that would change the answer and that we lack, each with the value
// that changes nothing.
constexpr std::string_view kUnsupportedInCompletions = R"({
  "functions": [], "function_call": "none", "audio": null, "modalities": ["text"],
  "prediction": null, "web_search_options": null, "verbosity": "medium",
  "use_beam_search": false, "length_penalty": 1, "prompt_logprobs": null, "truncate_prompt_tokens": null,
  "include_stop_str_in_output": false, "skip_special_tokens": true, "bad_words": [], "allowed_token_ids": null,
  "logits_processors": null, "prompt_embeds": null, "guided_json": null, "guided_regex": null,
  "guided_choice": null, "guided_grammar": null, "structured_outputs": null, "chat_template": null,
  "documents": null, "add_special_tokens": null,
  "grammar": "", "json_schema": null, "n_predict": null, "lora": [], "samplers": null, "mirostat": 0,
  "typical_p": 1, "tfs_z": 1, "top_a": 0, "repeat_penalty": 1, "dry_multiplier": 0, "xtc_probability": 0,
  "dynatemp_range": 0, "top_n_sigma": -1, "no_repeat_ngram_size": 0, "num_beams": 1
})";

int read_logprobs(const Field& body, bool chat) {
  const Field wanted = body["logprobs"];
  const Field alternatives = body["top_logprobs"];
  if (!chat && wanted && !wanted.json().is_boolean()) return wanted.integer(0, 0, kMaxLogprobs);
  const int count = alternatives.integer(0, 0, kMaxLogprobs);
  if (count > 0 && !wanted.flag()) alternatives.refuse("needs 'logprobs' to be true");
  return wanted.flag() ? count : -1;
}

Request begin_completion(const Field& body, const Setting& setting, bool chat) {
  static const Json kNeutral = parse_json(kUnsupportedInCompletions, "unsupported parameters");
  Request request = begin_request(body, setting, body["stop"]);
  refuse_unsupported(body, kNeutral);
  for (const char* name : chat ? std::vector{"prompt", "echo", "suffix"} : std::vector{"messages", "tools"}) {
    if (body[name] && body[name].json() != false && body[name].json() != Json(""))
      body[name].refuse("belongs to the other completions route", "unsupported_parameter");
  }
  request.choices_per_prompt = body["n"].integer(1, 1, setting.options.limits.choices);
  request.sampling.logprobs = read_logprobs(body, chat);
  if (body["best_of"].integer(1, 1, INT_MAX) > request.choices_per_prompt)
    body["best_of"].refuse("is not supported above 'n'", "unsupported_parameter");
  if (body["min_tokens"].integer(0, 0, INT_MAX) > 0 && !request.ignores_eos)
    body["min_tokens"].refuse("is supported only with 'ignore_eos'", "unsupported_parameter");
  request.id = random_id(chat ? "chatcmpl-" : "cmpl-");
  request.schema_field = "response_format";
  request.make_writer = [&tokenizer = setting.text.tokenizer(), chat,
                         usage = body["stream_options"]["include_usage"].flag()](const Request& own) {
    return completion_writer(own, tokenizer, chat, usage);
  };
  return request;
}

int read_max_tokens(const Field& body, int otherwise, int least) {
  return body["max_completion_tokens"].integer(body["max_tokens"].integer(otherwise, least, INT_MAX), least,
                                               INT_MAX);
}

std::shared_ptr<const Json> read_response_format(const Field& format, const Setting& setting) {
  const std::string type = format ? format["type"].text() : "text";
  if (type == "text") return nullptr;
  if (type != "json_object" && type != "json_schema")
    format["type"].refuse("must be text, json_object or json_schema");
  // llama.cpp's clients put a schema beside json_object.
  const Field schema = type == "json_schema" ? format["json_schema"]["schema"] : format["schema"];
  return type == "json_object" && !schema ? any_object_schema() : read_schema(schema, setting);
}

text::ToolCall read_call(const std::string& id, const Field& function) {
  const Field arguments = function["arguments"];
  if (function["input"])
    return {id, function["name"].text(), dump_json({{"input", function["input"].json()}})};
  const bool is_json = arguments && !arguments.json().is_string();
  return {id, function["name"].text(), is_json ? dump_json(arguments.json()) : arguments.text_or("")};
}

text::Message read_chat_message(const Field& message) {
  std::string role = message["role"].text();
  if (role == "developer") role = "system";
  // The role "function" belongs to OpenAI's older form of calls, with `function_call`.
  if (role == "function") role = "tool";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool")
    message["role"].refuse("must be system, developer, user, assistant or tool");
  if (role == "user") std::ignore = message["content"].json();
  text::Message turn{role, read_content(message[message["content"] ? "content" : "refusal"])};
  turn.reasoning = read_content(message[message["reasoning_content"] ? "reasoning_content" : "reasoning"]);
  turn.name = message["name"].text_or("");
  turn.call_id = message["tool_call_id"].text_or("");
  for (const Field& call : message["tool_calls"].items(kMaxMessages))
    turn.calls.push_back(read_call(call["id"].text_or(""), call[call["custom"] ? "custom" : "function"]));
  if (message["function_call"]) turn.calls.push_back(read_call("", message["function_call"]));
  return turn;
}

void read_chat_tools(const Field& body, const Setting& setting, text::Conversation& conversation) {
  for (const Field& tool : read_tool_list(body["tools"], setting)) {
    if (tool["type"].text() != "function") tool["type"].refuse("must be 'function'");
    add_tool(conversation, tool["function"], tool["function"]["parameters"], setting);
  }
  conversation.several_calls = body["parallel_tool_calls"].flag(true);
  const Field choice = body["tool_choice"];
  if (!choice || !choice.json().is_object())
    return choose_tools(conversation, choice, choice.text_or("auto"));
  const Field allowed = choice["allowed_tools"];
  std::vector<std::string> names;
  for (const Field& tool : allowed ? read_tool_list(allowed["tools"], setting) : std::vector{choice})
    names.push_back(tool["function"]["name"].text());
  conversation.several_calls &= static_cast<bool>(allowed);
  choose_tools(conversation, choice, allowed ? allowed["mode"].text_or("auto") : "required", names);
}

std::vector<Token> with_suffix(const std::vector<Token>& prefix, const Field& suffix,
                               const Setting& setting) {
  const text::Tokenizer& tokenizer = setting.text.tokenizer();
  const std::optional<text::Tokenizer::Infill> infill = tokenizer.infill();
  if (!infill)
    suffix.refuse("cannot be used: this model has no tokens for filling in a middle",
                  "unsupported_parameter");
  std::vector<Token> tokens = tokenizer.encode("", {.add_special = true});
  tokens.push_back(infill->prefix);
  tokens.insert(tokens.end(), prefix.begin(), prefix.end());
  tokens.push_back(infill->suffix);
  std::ranges::copy(
      tokenizer.encode(suffix.text(), {.most = static_cast<std::size_t>(setting.context_tokens)}),
      std::back_inserter(tokens));
  tokens.push_back(infill->middle);
  return tokens;
}

}  // namespace

text::Conversation read_chat(const Field& body, const Setting& setting) {
  text::Conversation conversation{.continues = body["continue_final_message"].flag()};
  if (!body["add_generation_prompt"].flag(true) && !conversation.continues)
    body["add_generation_prompt"].refuse("can be false only with 'continue_final_message'",
                                         "unsupported_parameter");
  for (const Field& message : body["messages"].items(kMaxMessages))
    conversation.messages.push_back(read_chat_message(message));
  read_chat_tools(body, setting, conversation);
  conversation.answer = read_response_format(body["response_format"], setting);
  conversation.effort = read_effort(body["reasoning_effort"]);
  if (const Field variables = body["chat_template_kwargs"])
    conversation.variables = std::make_shared<const Json>(variables.object());
  return conversation;
}

Request read_chat_completion(const Field& body, const Setting& setting) {
  Request request = begin_completion(body, setting, true);
  add_conversation(request, read_chat(body, setting), read_max_tokens(body, INT_MAX, 1), body["messages"],
                   setting);
  return request;
}

Request read_completion(const Field& body, const Setting& setting) {
  const text::Tokenizer& tokenizer = setting.text.tokenizer();
  Request request = begin_completion(body, setting, false);
  if (auto answer = read_response_format(body["response_format"], setting)) {
    request.format.forms[0].shape = {grammar::ReplyShape::Content::kJson, std::move(answer)};
    request.format.enforcement = text::ReplyFormat::Enforcement::kAlways;
  }
  const bool echo = body["echo"].flag();
  const bool fills_in = !body["suffix"].text_or("").empty();
  if (echo && fills_in) body["echo"].refuse("cannot be combined with 'suffix'");
  request.scores_prompts = echo && request.sampling.logprobs >= 0;
  if (request.scores_prompts) request.cache_group.reset();
  const int max_tokens = read_max_tokens(body, kDefaultCompletionTokens, echo ? 0 : 1);

  const Field all = body["prompt"];
  if (all.json().is_array() && all.json().empty()) all.refuse("is empty");
  const bool several = all.json().is_array() && !all.json()[0].is_number();
  for (const Field& one :
       several ? all.items(setting.options.limits.choices / request.choices_per_prompt) : std::vector{all}) {
    std::vector<Token> tokens;
    std::string bytes;
    if (one.json().is_array()) {
      if (std::ssize(one.json()) > setting.context_tokens)
        throw too_long(std::ssize(one.json()), setting.context_tokens, one.path());
      for (const Field& id : one.items(setting.context_tokens)) {
        tokens.push_back(read_token(id, setting));
        if (echo) bytes += tokenizer.piece(tokens.back());
      }
    } else {
      tokens = tokenizer.encode(
          one.text(), {.add_special = !fills_in, .most = static_cast<std::size_t>(setting.context_tokens)});
      if (echo) bytes = one.text();
    }
    add_prompt(request, fills_in ? with_suffix(tokens, body["suffix"], setting) : std::move(tokens),
               max_tokens, one, setting);
    text::take_characters(bytes, request.prompts.back().echo, true);
  }
  return request;
}

}  // namespace millrace::api
