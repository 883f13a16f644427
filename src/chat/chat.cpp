#include "chat/chat.h"

#include <mutex>

#include "base/budget.h"
#include "base/text.h"
#include "chat-auto-parser.h"
#include "json-schema-to-grammar.h"
#include "log.h"

// From cmake/chat/chat.patch.
extern void (*common_interrupt)();
common_chat_template& common_chat_templates_default(common_chat_templates* templates);

// Replies are held to the grammars of src/grammar, so llama.cpp's are not made.
std::string build_grammar(const std::function<void(const common_grammar_builder&)>& /*cb*/,
                          const common_grammar_options& /*options*/) {
  return {};
}

namespace millrace::chat {
namespace {

// Extracts a template's complaint and its line from an error message, which quotes the template's source
// first.
std::string complaint_of(std::string_view what) {
  const std::size_t place = what.find(" at line ");
  const std::size_t cause = what.rfind("Error: ");
  if (place == std::string_view::npos || cause == std::string_view::npos || cause < place)
    return printable(trim(what).substr(0, 400));
  const std::string_view line = what.substr(place + 4, what.find(',', place) - place - 4);
  return std::format("{}: {}", line, printable(what.substr(cause + 7, 400)));
}

template <typename Work>
auto with_complaints(const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    Budget::check();
    throw InputError("{}", complaint_of(error.what()));
  }
}

common_chat_templates_ptr load_templates(const std::string& source, const Chat::Vocabulary& vocabulary) {
  static std::once_flag set_up;
  std::call_once(set_up, [] {
    common_log_set_verbosity_thold(-1);  // llama.cpp's messages would quote prompts and replies.
    common_interrupt = Budget::check;
  });
  // llama.cpp would take "chatml" or an empty source for the name of a built-in template. An empty Jinja
  // comment at the start prevents that, and changes nothing else.
  auto templates =
      common_chat_templates_init(nullptr, source == "chatml" || source.empty() ? "{##}" + source : source,
                                 vocabulary.bos, vocabulary.eos);
  common_peg_tokens added;
  for (const auto& [text, token] : vocabulary.added) {
    added.ids[text] = token;
    added.tokens[token] = {text, LLAMA_TOKEN_ATTR_CONTROL};
  }
  common_chat_templates_set_specials(templates.get(), std::move(added));
  return templates;
}

common_chat_templates_inputs inputs_of(const ChatInput& input) {
  common_chat_templates_inputs inputs;
  for (const Message& message : input.messages) {
    common_chat_msg& turn = inputs.messages.emplace_back();
    turn.role = message.role;
    turn.content = message.content;
    turn.reasoning_content = message.reasoning;
    turn.tool_name = message.name;
    turn.tool_call_id = message.call_id;
    for (const ToolCall& call : message.calls)
      turn.tool_calls.push_back({call.name, call.arguments, call.id});
  }
  for (const Tool& tool : input.tools) inputs.tools.push_back({tool.name, tool.description, tool.parameters});
  inputs.tool_choice = input.must_call ? COMMON_CHAT_TOOL_CHOICE_REQUIRED : COMMON_CHAT_TOOL_CHOICE_AUTO;
  inputs.parallel_tool_calls = input.several_calls;
  inputs.json_schema = input.answer_schema;
  inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
  inputs.enable_thinking = input.thinks;
  inputs.add_generation_prompt = !input.continues;
  if (input.continues) inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
  inputs.chat_template_kwargs = input.variables;
  return inputs;
}

void amend(autoparser::analyze_tools& calls) {
  // Otherwise a space before the tag that ends a call would leave its arguments unclosed.
  calls.arguments.tolerate_intertag_whitespace = true;
  // arguments.cpp looks for the mark that ends an argument's name directly after it.
  if (calls.arguments.name_suffix.empty()) calls.arguments.name_suffix.swap(calls.arguments.value_prefix);
  // In Mistral's format the marker that follows a call's id is taken to follow its name too.
  if (calls.function.name_suffix == calls.call_id.suffix) calls.function.name_suffix.clear();
}

void assume_tagged_calls(autoparser::autoparser& analysis) {
  analysis.jinja_caps.supports_tool_calls = true;
  analysis.tools.format = {.mode = autoparser::tool_format::JSON_NATIVE,
                           .per_call_start = "<tool_call>",
                           .per_call_end = "</tool_call>",
                           .parameter_order = {"name", "arguments"}};
}

}  // namespace

struct Chat::Templates {
  common_chat_templates_ptr usual;
  // For continuing a message. It assumes no reasoning, for which llama.cpp would write empty tags.
  common_chat_templates_ptr continuing;
};

Chat::Chat(const std::string& source, const Vocabulary& vocabulary)
    : templates_(std::make_unique<Templates>()) {
  const auto load = [&] {
    common_chat_templates_ptr templates = with_complaints([&] { return load_templates(source, vocabulary); });
    common_chat_template& loaded = common_chat_templates_default(templates.get());
    // llama.cpp's probe misses some templates that have a system role, so text/history.cpp has its own.
    loaded.caps.supports_system_role = true;
    if (loaded.analysis) amend(loaded.analysis->tools);
    const jinja::caps& caps = loaded.caps;
    abilities_ = {caps.supports_tools, caps.supports_tool_calls, true, caps.supports_parallel_tool_calls,
                  caps.reasoning_effort_levels};
    if (loaded.analysis && loaded.analysis->tools.format.mode == autoparser::tool_format::NONE) {
      abilities_.reads_calls = !caps.supports_tools || source.find("<tool_call>") != std::string::npos;
      abilities_.writes_calls = false;
      abilities_.several_calls = true;
      assume_tagged_calls(*loaded.analysis);
    }
    return templates;
  };
  templates_->usual = load();
  autoparser::autoparser* analysis = common_chat_templates_default(templates_->usual.get()).analysis.get();
  if (analysis == nullptr || analysis->reasoning.mode != autoparser::reasoning_mode::NONE) return;
  const bool is_solar = source.find("<|begin|>assistant<|think|>") != std::string::npos;
  if (!is_solar && !vocabulary.added.contains("<think>")) return;
  analysis->reasoning.mode = autoparser::reasoning_mode::TAG_BASED;
  analysis->reasoning.start = is_solar ? "<|think|>" : "<think>";
  analysis->reasoning.end = is_solar ? "<|end|><|begin|>assistant" : "</think>";
  templates_->continuing = load();
}

Chat::~Chat() = default;

AppliedChat Chat::apply(const ChatInput& input) const {
  const auto& templates =
      input.continues && templates_->continuing ? templates_->continuing : templates_->usual;
  common_chat_templates_inputs inputs = inputs_of(input);
  const auto run = [&] { return common_chat_templates_apply(templates.get(), inputs); };
  common_chat_params applied = with_complaints(run);
  if (!input.unlisted_tools.empty()) {
    // One call makes both the prompt and the parser. The parser needs no more than the names of these tools.
    for (const Tool& tool : input.unlisted_tools)
      inputs.tools.push_back({tool.name, "", R"({"type": "object", "properties": {}})"});
    applied.parser = with_complaints(run).parser;
  }
  return {applied.prompt.str(), applied.generation_prompt, applied.additional_stops, applied.preserved_tokens,
          std::make_shared<ChatParser>(applied)};
}

}  // namespace millrace::chat
