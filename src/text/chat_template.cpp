#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/budget.h"

namespace millrace::text {
namespace {

using Content = grammar::ReplyShape::Content;

constexpr double kLoadingSeconds = 10;
constexpr std::uint64_t kLoadingBytes = 256'000'000;

// Returns the template's level of reasoning effort that is nearest to the one asked for.
std::string nearest_effort(const std::string& asked, const std::vector<std::string>& levels) {
  const auto rank = [](const std::string& level) {
    return std::ranges::find(kEfforts, level) - kEfforts.begin();
  };
  if (levels.empty()) return asked;
  return *std::ranges::min_element(
      levels, {}, [&](const std::string& level) { return std::abs(2 * (rank(level) - rank(asked)) - 1); });
}

// A client may send any text as an earlier call's arguments, but templates need a JSON object, so other text
// is wrapped in one.
Json arguments_of(const ToolCall& call) {
  std::optional<Json> arguments = try_parse_json(call.arguments.empty() ? "{}" : call.arguments);
  if (arguments && arguments->is_object()) return std::move(*arguments);
  return {{"invalid_json", call.arguments}};
}

// Makes a tool's schema forbid arguments that it does not name, where that is safe. A function cannot take
// such an argument, and many formats have no way to write one.
std::shared_ptr<const Json> with_named_arguments(const std::shared_ptr<const Json>& parameters) {
  const auto has = [&](const char* keyword) { return parameters->contains(keyword); };
  if (!has("properties") ||
      std::ranges::any_of(std::array{"additionalProperties", "patternProperties", "minProperties", "allOf",
                                     "anyOf", "oneOf", "$ref"},
                          has))
    return parameters;
  Json closed = *parameters;
  for (const Json& name : parameters->value("required", Json::array())) {
    if (!name.is_string() || !closed["properties"].contains(name)) return parameters;
  }
  closed["additionalProperties"] = false;
  return std::make_shared<const Json>(std::move(closed));
}

// A template may refuse a conversation that is valid for its protocol. The conversation is then tried in ever
// plainer forms. If the template refuses them all, its first error goes to the client.
chat::AppliedChat apply_with_repairs(const chat::Chat& chat, const chat::ChatInput& input,
                                     const std::string& template_name) {
  std::string complaint;
  for (const bool simplifies_tools : {false, true}) {
    enum History { kAsItIs, kAlternating, kWithoutCalls };
    for (const History history : {kAsItIs, kAlternating, kWithoutCalls}) {
      try {
        if (complaint.empty()) return chat.apply(input);
        chat::ChatInput repaired = input;
        if (simplifies_tools) simplify_tools(repaired);
        if (history != kAsItIs) alternate_turns(repaired, history == kAlternating);
        return chat.apply(repaired);
      } catch (const OverBudget&) {
        throw;
      } catch (const InputError& error) {
        if (complaint.empty()) complaint = std::format("{}: {}", template_name, error.what());
      }
    }
  }
  throw InputError("{}", complaint);
}

bool has_plain_replies(const chat::Chat& chat) {
  const chat::AppliedChat applied = chat.apply({{{"user", "Hello"}}});
  if (std::ranges::count(applied.parser->syntax().nodes, chat::Syntax::Role::kReasoning,
                         &chat::Syntax::Node::role) > 0)
    return false;
  chat::ReplyText text;
  text.append(applied.opening + "Hello", 0);
  return applied.parser->parse(text, true, false).message.content == "Hello" &&
         std::ranges::all_of(applied.parser->syntax().nodes, [](const chat::Syntax::Node& node) {
           return node.kind != chat::Syntax::Kind::kUntil || node.children.empty();
         });
}

}  // namespace

ChatTemplate::Variant::Variant(const std::string& source, const chat::Chat::Vocabulary& vocabulary)
    : chat(source, vocabulary),
      habits(learn_capabilities(chat, source)),
      shows_schema(source.find("response_format") != std::string::npos) {}

ChatTemplate::ChatTemplate(ChatFormat format, const Tokenizer& tokenizer)
    : format_(std::move(format)), tokenizer_(tokenizer) {
  std::map<std::string, std::string> named = tokenizer.named();
  chat::Chat::Vocabulary vocabulary{format_.is_built_in && !tokenizer.adds_bos() ? "" : named["bos_token"],
                                    named["eos_token"]};
  const std::string sources = format_.source + format_.source_with_tools + "<think></think><|constrain|>";
  for (const AddedToken& added : tokenizer.added().all()) {
    if (added.is_marker && sources.find(added.spelling) != std::string::npos)
      vocabulary.added[added.spelling] = added.token;
  }
  try {
    const Budget budget({kLoadingSeconds, kLoadingBytes});
    usual_ = std::make_unique<Variant>(format_.source, vocabulary);
    if (!format_.source_with_tools.empty())
      with_tools_ = std::make_unique<Variant>(format_.source_with_tools, vocabulary);
    replies_are_plain_ = usual_->habits.writes_without_tools && has_plain_replies(usual_->chat);
  } catch (const InputError& error) {
    throw InputError("{} cannot be used: {}", format_.name, error.what());
  }
}

std::string ChatTemplate::shielded(std::string_view text) const {
  return tokenizer_.added().shielded(text, AddedTokens::Shield::kMarkers);
}

Json ChatTemplate::shielded(const Json& value) const {
  if (value.is_string()) return shielded(std::string_view(value.get_ref<const std::string&>()));
  if (!value.is_structured()) return value;
  Json safe = value.is_array() ? Json::array() : Json::object();
  for (const auto& [key, inner] : value.items()) {
    Budget::check();
    (value.is_array() ? safe.emplace_back() : safe[shielded(std::string_view(key))]) = shielded(inner);
  }
  return safe;
}

chat::ChatInput ChatTemplate::input_of(const Conversation& conversation,
                                       const TemplateCapabilities& habits) const {
  const auto safe = [&](std::string_view text) { return shielded(text); };
  chat::ChatInput input{.several_calls = conversation.several_calls, .continues = conversation.continues};
  for (const Message& message : conversation.messages) {
    // Some clients keep the model's own <think> tags in an assistant's message, so those stay markers.
    const auto shield =
        message.role == "assistant" ? AddedTokens::Shield::kControlTokens : AddedTokens::Shield::kMarkers;
    Message& turn = input.messages.emplace_back(Message{message.role,
                                                        tokenizer_.added().shielded(message.content, shield),
                                                        safe(message.reasoning),
                                                        {},
                                                        safe(message.name),
                                                        safe(message.call_id)});
    for (const ToolCall& call : message.calls)
      turn.calls.push_back({safe(call.id), safe(call.name), dump_json(shielded(arguments_of(call)))});
  }
  // If every tool is deferred, all are listed anyway, because a template explains how to call tools only if
  // it has some to list.
  const bool lists_all = std::ranges::all_of(conversation.tools, &Tool::is_deferred);
  for (const Tool& tool : conversation.tools) {
    (lists_all || !tool.is_deferred ? input.tools : input.unlisted_tools)
        .push_back({tool.name, safe(tool.description), dump_json(shielded(*tool.parameters))});
  }

  Json variables = conversation.variables ? shielded(*conversation.variables) : Json::object();
  for (const char* own : {"messages", "tools", "add_generation_prompt"}) variables.erase(own);
  input.thinks = conversation.thinks.value_or(conversation.effort != "none");
  if (const Json asked = variables.value("enable_thinking", Json()); asked.is_boolean()) input.thinks = asked;
  if (!conversation.effort.empty())
    variables.emplace("reasoning_effort", nearest_effort(conversation.effort, habits.abilities.efforts));
  for (const auto& [name, spelling] : tokenizer_.named()) variables.emplace(name, spelling);
  for (const auto& [name, value] : variables.items()) input.variables[name] = dump_json(value);
  suit_to_capabilities(input, habits);
  return input;
}

void ChatTemplate::reveal_markers(const chat::AppliedChat& applied, ReplyFormat& reply) const {
  std::set<std::string_view> texts(applied.markers.begin(), applied.markers.end());
  for (const chat::Syntax::Node& node : applied.parser->syntax().nodes) {
    if (node.kind == chat::Syntax::Kind::kToken || !applied.opening.starts_with(node.text))
      texts.insert(node.text);
  }
  for (const std::string_view text : texts) {
    tokenizer_.added().split(
        text, false, [](auto...) { return true; },
        [&](const AddedToken& added) {
          reply.visible.insert(added.token);
          return true;
        });
  }
}

ChatTemplate::Prompt ChatTemplate::write(const Conversation& conversation, std::size_t most_tokens) const {
  const Variant& variant = with_tools_ && !conversation.tools.empty() ? *with_tools_ : *usual_;
  chat::ChatInput input = input_of(conversation, variant.habits);
  const auto apply = [&] { return apply_with_repairs(variant.chat, input, format_.name); };
  ReplyFormat reply{.forms = {},
                    .stops = format_.stops,
                    .drop_leading_space = format_.reply_follows_space || tokenizer_.adds_leading_space()};
  chat::AppliedChat applied;
  if (!conversation.tools.empty()) {
    reply.ends_with_first_call = !conversation.several_calls;
    input.must_call = conversation.must_call || conversation.answer;
    applied = apply();
    ReplyFormat::Form& form = reply.forms.emplace_back(applied.parser);
    form.shape.content = input.must_call ? Content::kNone : Content::kText;
    form.shape.python = variant.habits.python;
    for (const Tool& tool : conversation.tools) {
      reply.parameters[tool.name] = tool.parameters;
      if (tool.callable)
        form.shape.tools[tool.name] =
            tool.strict || conversation.must_call ? with_named_arguments(tool.parameters) : nullptr;
    }
    reply.enforcement =
        input.must_call ? ReplyFormat::Enforcement::kAlways : ReplyFormat::Enforcement::kInCalls;
    reveal_markers(applied, reply);
  }
  if (conversation.tools.empty() || (conversation.answer && !conversation.must_call)) {
    input.must_call = false;
    if (conversation.answer)
      input.answer_schema = variant.shows_schema && !conversation.answer->empty()
                                ? dump_json(shielded(*conversation.answer))
                                : R"({"type": "object"})";
    applied = apply();
    const bool is_plain =
        replies_are_plain_ && conversation.tools.empty() && !(conversation.continues && conversation.answer);
    reply.forms.push_back({is_plain ? nullptr : applied.parser,
                           {conversation.answer ? Content::kJson : Content::kText, conversation.answer}});
    if (conversation.answer) reply.enforcement = ReplyFormat::Enforcement::kAlways;
    if (!is_plain) reveal_markers(applied, reply);
  }
  if (reply.forms[0].parser) reply.opening = applied.opening;
  reply.stops.insert(reply.stops.end(), applied.stops.begin(), applied.stops.end());
  reply.drop_leading_space &= !conversation.continues;

  std::vector<Token> tokens = tokenizer_.encode(applied.prompt, {.was_shielded = true, .most = most_tokens});
  if (const std::optional<Token> bos = tokenizer_.bos();
      bos && format_.relies_on_added_bos && tokenizer_.adds_bos() && std::ranges::count(tokens, *bos) == 0)
    tokens.insert(tokens.begin(), *bos);
  return {std::move(tokens), std::move(reply)};
}

}  // namespace millrace::text
