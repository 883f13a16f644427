#include "base/budget.h"
#include "chat/chat.h"
#include "target.h"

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
      "{% macro show(x, y=1) %}{{ x | tojson(indent=y) }}{% endmacro %}{{ show([messages[0].role]) }}"
      "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(', ') }}{{ "
      "range(3) | length }}"};
}

void feed(std::string_view bytes) {
  const Budget budget({1, 256'000'000});
  std::ignore = chat::Chat(std::string(bytes), {}).apply({{{"system", " a "}, {"user", "hello"}}});
}

}  // namespace millrace::fuzz
