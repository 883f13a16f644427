#include <nlohmann/json.hpp>

#include "target.h"
#include "text/jinja/template.h"

// A model file brings its own chat template.
namespace millrace::fuzz {

std::vector<std::string> seeds() {
  return {
      "{% for m in messages %}{{ '<' + m['role'] + '>' ~ m.content | trim }}{% if not loop.last %}\n{% endif "
      "%}{% endfor %}",
      "{%- set n = namespace(i=0) %}{% for m in messages[::-1] if m.role != 'system' %}{% set n.i = n.i + 2 "
      "* 3 % 4 %}"
      "{{ m.content.split('l')[-1] if m.content is string else none }}{% else %}{# empty #}{% endfor %}{{ "
      "n.i }}",
      "{% macro show(x, y=1) %}{{ x | tojson(indent=y) }}{% endmacro %}{{ show(messages) }}"
      "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(', ') }}{{ "
      "range(3) | length }}"};
}

void feed(std::string_view bytes) {
  static const Json kMessages =
      parse_json(R"([{"role":"system","content":" a "},{"role":"user","content":"hello"}])", "seed");
  text::jinja::Dict variables;
  variables.set("messages", text::jinja::from_json(kMessages));
  std::ignore = text::jinja::Template(bytes, "template").render(std::move(variables));
}

}  // namespace millrace::fuzz
