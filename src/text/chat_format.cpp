#include "text/chat_format.h"

#include <array>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "text/tokenizer.h"

namespace millrace::text {
namespace {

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
{%- endfor %}Assistant:)"},

    {"chatml", "<|im_end|>", false, R"({{ bos_token }}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{{- '<|im_start|>assistant\n' }})"},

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
{{- header('assistant') }})"},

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

ChatFormat choose_chat_format(const Tokenizer& tokenizer, const std::string& choice) {
  ChatFormat format{.name = "the model's chat template",
                    .source = tokenizer.chat_template(),
                    .reply_follows_space = tokenizer.adds_leading_space()};
  if (const auto bos = tokenizer.bos()) format.bos_token = tokenizer.spelling(*bos);
  if (const auto eos = tokenizer.eos()) format.eos_token = tokenizer.spelling(*eos);
  if (choice.empty() && !format.source.empty()) return format;

  const std::string name = choice.empty() ? "plain" : lower(trim(choice));
  for (const BuiltIn& built_in : kBuiltIns) {
    if (built_in.name != name) continue;
    format.name = std::format("the {} chat format", name);
    format.source = built_in.source;
    format.stops = {std::string(built_in.stop)};
    if (name == "plain") format.stops.emplace_back("\nAssistant:");
    format.reply_follows_space |= built_in.reply_follows_space;
    if (!tokenizer.adds_bos()) format.bos_token.clear();
    return format;
  }
  if (!fs::exists(choice))
    throw InputError("--chat-template: '{}' is neither a file nor one of {}", choice, chat_format_names());
  format.name = fs::path(choice).filename();  // Clients see it in errors.
  format.source = read_text(choice, 1'000'000);
  return format;
}

}  // namespace millrace::text
