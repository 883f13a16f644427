#include "api/request.h"

#include <nlohmann/json.hpp>

#include <climits>
#include <random>

#include "api/http.h"
#include "base/budget.h"
#include "base/text.h"
#include "text/prefixes.h"

namespace millrace::api {
namespace {

constexpr std::size_t kLeastLongPrompt = 512;  // In tokens. A shorter one is soon computed again.

constexpr std::size_t kMaxStops = 64;
constexpr std::size_t kMaxStopBytes = 256;
constexpr std::size_t kMaxSaltBytes = 1024;
constexpr std::size_t kMaxTools = 512;
constexpr std::size_t kMaxNameBytes = 128;

std::uint64_t read_seed(const Field& seed) {
  // The device is kept, since opening one takes tens of microseconds in a virtual machine.
  thread_local std::random_device device;
  if (!seed || (seed.json().is_number_integer() && seed.json().dump() == "-1"))
    return (std::uint64_t{device()} << 32) | device();
  if (!seed.json().is_number_integer()) seed.refuse("must be a whole number of 64 bits");
  return seed.json().get<std::uint64_t>();
}

sample::Params read_sampling(const Field& body, const text::TextModel& text) {
  const sample::Params& own = text.sampling();
  const int vocabulary = text.tokenizer().size();
  sample::Params params{
      .temperature = body["temperature"].number(own.temperature, 0, 100),
      .top_p = body["top_p"].number(own.top_p, 0, 1),
      .top_k = std::max(0, body["top_k"].integer(own.top_k, -1, INT_MAX)),
      .min_p = body["min_p"].number(own.min_p, 0, 1),
      .presence_penalty = body["presence_penalty"].number(0, -2, 2),
      .frequency_penalty = body["frequency_penalty"].number(0, -2, 2),
      .repetition_penalty = body["repetition_penalty"].number(own.repetition_penalty, 0.01F, 100),
      .seed = read_seed(body["seed"]),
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

// A stop string can hold a control token, which otherwise adds no text to a reply.
void reveal_stops(text::ReplyFormat& format, const text::Tokenizer& tokenizer) {
  for (const std::string& stop : format.stops) {
    for (std::size_t at = 0; at < stop.size(); ++at) {
      if (const text::AddedToken* added = tokenizer.added().at_start_of(std::string_view(stop).substr(at)))
        format.visible.insert(added->token);
    }
  }
}

void check_size(const Field& field, std::size_t limit) {
  if (const std::size_t bytes = dump_json(field.json()).size(); bytes > limit)
    field.refuse(std::format("takes {} bytes; the limit is {}", bytes, limit));
}

// Claude Code begins its system prompt with a line that changes with every request, and is meant for billing.
void drop_billing_line(std::string& system) {
  if (!system.starts_with("x-anthropic-billing-header:")) return;
  const std::size_t end = system.find('\n');
  system.erase(0, end == std::string::npos ? end : end + 1);
}

}  // namespace

int read_priority(const Field& body) { return body["priority"].integer(0, INT_MIN, INT_MAX); }

Request begin_request(const Field& body, const Setting& setting, const Field& stops) {
  const text::Tokenizer& tokenizer = setting.text.tokenizer();
  Request request{.model = setting.model_name, .sampling = read_sampling(body, setting.text)};
  request.stream = body["stream"].flag();
  request.priority = read_priority(body);
  request.format.stops = read_stops(stops);
  reveal_stops(request.format, tokenizer);
  request.ignores_eos = body["ignore_eos"].flag();
  if (!request.ignores_eos) request.stop_tokens = tokenizer.stop_tokens();
  for (const Field& id : body["stop_token_ids"].items(kMaxStops))
    request.stop_tokens.push_back(read_token(id, setting));
  const std::string salt = body["cache_salt"].text_or("");
  if (salt.size() > kMaxSaltBytes)
    body["cache_salt"].refuse(std::format("may be at most {} bytes long", kMaxSaltBytes));
  if (body["cache_prompt"].flag(true))
    // A key's name has no space, so two different keys never share a group.
    request.cache_group = setting.key_name + " " + salt;
  return request;
}

Refusal too_long(std::int64_t prompt_tokens, int context_tokens, const std::string& field) {
  return {400, "context_length_exceeded",
          std::format("prompt is too long: {} tokens > {} maximum. This model's maximum context length is {} "
                      "tokens, of which the reply needs at least one.",
                      prompt_tokens, context_tokens - 1, context_tokens),
          field};
}

void add_prompt(Request& request, std::vector<Token> tokens, int max_tokens, const Field& source,
                const Setting& setting) {
  if (tokens.empty()) {
    const std::optional<Token> bos = setting.text.tokenizer().bos();
    if (!bos) source.refuse("is empty");
    tokens.push_back(*bos);
  }
  const std::int64_t room = setting.context_tokens - std::ssize(tokens);
  if (room < 1) throw too_long(std::ssize(tokens), setting.context_tokens, source.path());
  if (request.ignores_eos && request.format.enforcement == text::ReplyFormat::Enforcement::kAlways)
    Field(nullptr, "ignore_eos").refuse("cannot be combined with a response format or a forced tool call");
  if (request.ignores_eos) request.format.enforcement = text::ReplyFormat::Enforcement::kNone;
  request.prompts.push_back({std::move(tokens), static_cast<int>(std::min<std::int64_t>(max_tokens, room))});
}

void add_conversation(Request& request, text::Conversation conversation, int max_tokens, const Field& source,
                      const Setting& setting) {
  std::vector<text::Message>& messages = conversation.messages;
  if (messages.empty()) source.refuse("must hold at least one message");
  if (conversation.continues &&
      (messages.size() < 2 || messages.back().role != "assistant" || !messages.back().calls.empty()))
    source.refuse(
        "must end with a message of the assistant's that has no call, for the reply to continue it");
  if (conversation.continues && messages.back().content.empty() && messages.back().reasoning.empty()) {
    messages.pop_back();
    conversation.continues = false;
  }
  std::size_t text_bytes = 0;
  for (text::Message& message : messages) {
    if (message.role == "system") drop_billing_line(message.content);
    text_bytes += message.content.size() + message.reasoning.size();
    for (const text::ToolCall& call : message.calls) text_bytes += call.arguments.size();
  }
  if (const std::size_t limit = setting.options.limits.body_bytes; text_bytes > limit)
    source.refuse(std::format("has over {} bytes of text: the prompt is too long", limit),
                  "context_length_exceeded");
  const text::ChatTemplate& chat = setting.text.chat();
  if (!conversation.tools.empty() && !chat.reads_calls()) {
    Field(nullptr, "tools")
        .refuse(
            "cannot be used: this model's chat template writes calls in a way that Millrace cannot read. "
            "Start the server with --chat-template to choose another",
            "unsupported_parameter");
  }
  if (!conversation.tools.empty() && !conversation.answer) request.schema_field = "tools";

  text::ChatTemplate::Prompt prompt;
  try {
    // An agent works out from the excess how much it must leave out, so counting goes on past the context.
    const std::size_t context = setting.context_tokens;
    prompt =
        chat.write(conversation, std::clamp(setting.options.limits.counted_tokens, context, 2 * context));
  } catch (const InputError& error) {
    source.refuse(std::format("is refused: {}", error.what()));
  }
  std::vector<std::string> stops = std::exchange(request.format, std::move(prompt.reply)).stops;
  if (request.ignores_eos || conversation.answer) request.format.stops.clear();
  for (const std::string& stop : request.format.stops) {
    if (const text::AddedToken* added = setting.text.tokenizer().added().find(stop))
      request.stop_tokens.push_back(added->token);
  }
  std::ranges::move(stops, std::back_inserter(request.format.stops));
  reveal_stops(request.format, setting.text.tokenizer());
  add_prompt(request, std::move(prompt.tokens), max_tokens, source, setting);

  Prompt& added = request.prompts.back();
  if (!request.cache_group || added.tokens.size() < kLeastLongPrompt) return;
  added.system_tokens = text::system_tokens(chat, conversation, added.tokens);
  request.conversation = std::make_shared<const text::Conversation>(std::move(conversation));
}

void refuse_unsupported(const Field& body, const Json& neutral) {
  for (const auto& [name, value] : neutral.items()) {
    if (const Field field = body[name]; field && field.json() != value)
      field.refuse("is not supported, and would change the answer", "unsupported_parameter");
  }
}

Token read_token(const Field& id, const Setting& setting) {
  if (!id) id.refuse("must be a token id");
  return id.integer(0, 0, setting.text.tokenizer().size() - 1);
}

std::shared_ptr<const Json> read_schema(const Field& schema, const Setting& setting) {
  check_size(schema, setting.options.limits.schema_bytes);
  return std::make_shared<const Json>(schema.json() == true ? Json::object() : schema.object());
}

std::shared_ptr<const Json> any_object_schema() {
  return std::make_shared<const Json>(Json{{"type", "object"}});
}

std::string read_effort(const Field& effort) {
  if (effort && std::ranges::count(text::kEfforts, effort.text()) == 0)
    effort.refuse("must be one of " + join({text::kEfforts.begin(), text::kEfforts.end()}, ", "));
  return effort.text_or("");
}

std::vector<Field> read_tool_list(const Field& tools, const Setting& setting) {
  if (tools) check_size(tools, setting.options.limits.tools_bytes);
  return tools.items(kMaxTools);
}

void add_tool(text::Conversation& conversation, const Field& tool, const Field& parameters,
              const Setting& setting, const std::string& name_prefix) {
  const std::string name = name_prefix + tool["name"].text();
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.' || c == ':';
  };
  if (name.empty() || name.size() > kMaxNameBytes || !std::ranges::all_of(name, plain))
    tool["name"].refuse(std::format("must be 1 to {} letters, digits or any of _-.:", kMaxNameBytes));
  if (std::ranges::count(conversation.tools, name, &text::Tool::name) > 0)
    tool["name"].refuse("is the name of an earlier tool");
  if (conversation.tools.size() == kMaxTools)
    tool.refuse(std::format("is past the limit of {} tools", kMaxTools));
  static const auto kNoArguments = std::make_shared<const Json>(
      Json{{"type", "object"}, {"properties", Json::object()}, {"additionalProperties", false}});
  const bool has_schema = parameters && !parameters.object().empty();
  conversation.tools.push_back({name, tool["description"].text_or(""),
                                has_schema ? read_schema(parameters, setting) : kNoArguments,
                                tool["strict"].flag()});
  conversation.tools.back().is_deferred = tool["defer_loading"].flag();
}

std::string announce_tool(text::Tool& tool) {
  if (!tool.is_deferred || std::exchange(tool.is_announced, true))
    return std::format("The tool {} can be called.", tool.name);
  const Json definition = {
      {"name", tool.name}, {"description", tool.description}, {"parameters", *tool.parameters}};
  return "This tool can now be called like the others: " + dump_json(definition);
}

void refuse_hosted_tool(const Field& tool) {
  tool.refuse(
      std::format("cannot be used: this server does not run '{}', nor any other built-in tool. Offer a "
                  "function that the client runs",
                  tool["type"].text().substr(0, kMaxNameBytes)),
      "unsupported_parameter");
}

void choose_tools(text::Conversation& conversation, const Field& choice, const std::string& mode,
                  const std::optional<std::vector<std::string>>& names) {
  if (mode != "auto" && mode != "none" && mode != "required")
    choice.refuse("must be auto, none, required or a tool");
  std::vector<text::Tool>& tools = conversation.tools;
  for (text::Tool& tool : tools) tool.callable = !names || std::ranges::count(*names, tool.name) > 0;
  conversation.must_call = mode == "required";
  const bool any = std::ranges::any_of(tools, &text::Tool::callable);
  if (conversation.must_call && !any) choice.refuse("asks for a tool that 'tools' does not have");
  if (mode == "none" || !any) tools.clear();
}

void add_or_join(text::Conversation& conversation, text::Message message) {
  std::vector<text::Message>& messages = conversation.messages;
  if (messages.empty() || messages.back().role != message.role || message.role == "tool")
    return messages.push_back(std::move(message));
  const auto append = [](std::string& text, const std::string& more) {
    text.append(text.empty() || more.empty() ? "" : "\n\n") += more;
  };
  append(messages.back().content, message.content);
  append(messages.back().reasoning, message.reasoning);
  std::ranges::move(message.calls, std::back_inserter(messages.back().calls));
}

void compile_grammar(Request& request, const text::TextModel& text) {
  try {
    grammar::Matcher& matcher = request.grammar.emplace(text.grammars().compile(request.format));
    if (request.format.enforcement == text::ReplyFormat::Enforcement::kAlways)
      request.first_mask = matcher.allowed();
  } catch (const InputError& error) {
    Field(nullptr, request.schema_field)
        .refuse(std::format("is refused: {}", error.what()), "invalid_json_schema");
  }
}

}  // namespace millrace::api
