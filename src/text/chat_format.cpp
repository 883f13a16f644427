#include "text/chat_format.h"

#include <array>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace millrace::text {
namespace {

// A chat format that --chat-template can name, with its Jinja source.
struct BuiltIn {
  std::string_view name;
  std::string_view stop;
  bool reply_follows_space;
  std::string_view source;
};

constexpr std::array<BuiltIn, 5> kBuiltIns = {{
    {"plain", "\nUser:", true, R"({{ bos_token }}
{%- for m in messages if m.content %}
  {{- m.content + '\n\n' if m.role == 'system' else m.role | capitalize + ': ' + m.content + '\n' }}
{%- endfor %}{{ 'Assistant:' if add_generation_prompt }})"},

    {"chatml", "<|im_end|>", false, R"({{ bos_token }}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }})"},

    {"llama2", "[INST]", true,
     R"({% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n') %}
{%- for m in messages if m.role != 'system' %}
  {%- set head = '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if loop.first and system else '' %}
  {%- if m.role == 'user' %}{{ bos_token }}[INST] {{ (head + m.content) | trim }} [/INST]
  {%- else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}
{%- endfor %})"},

    {"llama3", "<|eot_id|>", false,
     R"({% macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token }}
{%- for m in messages %}{{ header(m.role) }}{{ m.content | trim }}<|eot_id|>{% endfor %}
{{- header('assistant') if add_generation_prompt }})"},

    {"mistral", "[INST]", true,
     R"({% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n') %}
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %} [INST] {{ system + '\n\n' if loop.first and system }}{{ m.content }} [/INST]
  {%- else %} {{ m.content }}{{ eos_token }}{% endif %}
{%- endfor %})"},
}};

}  // namespace

std::string chat_format_names() {
  std::vector<std::string> names;
  names.reserve(kBuiltIns.size());
  for (const BuiltIn& format : kBuiltIns) names.emplace_back(format.name);
  return join(names, ", ");
}

ChatFormat choose_chat_format(const model::Metadata& metadata, const std::string& choice) {
  ChatFormat format{.name = "the model's chat template",
                    .source = metadata.text("tokenizer.chat_template", ""),
                    .source_with_tools = metadata.text("tokenizer.chat_template.tool_use", ""),
                    .relies_on_added_bos = !metadata.has("millrace.tokenizer.eos_token_ids")};
  if (format.source.empty()) format.source = std::exchange(format.source_with_tools, {});
  if (choice.empty() && !format.source.empty()) return format;

  format = {};
  const std::string name = choice.empty() ? "plain" : lower(trim(choice));
  for (const BuiltIn& built_in : kBuiltIns) {
    if (built_in.name != name) continue;
    format.name = std::format("the {} chat format", name);
    format.source = built_in.source;
    format.stops = {std::string(built_in.stop)};
    if (name == "plain") format.stops.emplace_back("\nAssistant:");
    format.reply_follows_space = built_in.reply_follows_space;
    format.is_built_in = true;
    return format;
  }
  if (!fs::exists(choice))
    throw InputError("--chat-template: '{}' is neither a file nor one of {}", choice, chat_format_names());
  format.name = fs::path(choice).filename();  // Only the file's name is used, since clients see it in errors.
  format.source = read_text(choice, 1'000'000);
  return format;
}

}  // namespace millrace::text
