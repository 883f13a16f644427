#include <algorithm>
#include <format>
#include <memory>

#include "base/text.h"
#include "cli/command.h"

// The scripts are made from the program's own tree of subcommands and flags, so they cannot fall behind it.
namespace millrace::cli {
namespace {

// A subcommand or flag that the shell can complete.
struct Word {
  std::string text;
  std::string help;
  bool takes_value = false;
};

// One command in the tree of subcommands, with the words that may follow it.
struct Node {
  std::string path;  // "millrace cache prune"
  std::vector<Word> subcommands;
  std::vector<Word> flags;
};

void collect(const CLI::App& app, const std::string& path, std::vector<Node>& nodes) {
  Node node{path};
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_group().empty()) continue;  // CLI11 hides an option that has no group.
    for (const std::string& name : option->get_lnames()) {
      node.flags.push_back({"--" + name, option->get_description(), option->get_items_expected_min() > 0});
    }
  }
  for (const CLI::App* child :
       app.get_subcommands([](const CLI::App* child) { return !child->get_group().empty(); })) {
    node.subcommands.push_back({child->get_name(), child->get_description()});
    collect(*child, path + ' ' + child->get_name(), nodes);
  }
  nodes.push_back(std::move(node));
}

std::string texts_of(const std::vector<Word>& words, bool only_with_values = false) {
  std::vector<std::string> texts;
  for (const Word& word : words) {
    if (word.takes_value || !only_with_values) texts.push_back(word.text);
  }
  return join(texts, " ");
}

// A function for bash and zsh. Given the words before the cursor, it sets `subs`, `flags` and `valued`.
std::string posix_lookup(const std::vector<Node>& nodes) {
  std::string cases;
  for (const Node& node : nodes) {
    cases += std::format("      '{}') subs='{}' flags='{}' valued='{}' ;;\n", node.path,
                         texts_of(node.subcommands), texts_of(node.flags), texts_of(node.flags, true));
  }
  return std::format(R"(_millrace_lookup() {{
  local at= word
  for word in millrace "$@"; do
    case "${{at:+$at }}$word" in
{}      *) continue ;;
    esac
    at="${{at:+$at }}$word"
  done
}}
)",
                     cases);
}

std::string bash_script(const std::vector<Node>& nodes) {
  return posix_lookup(nodes) + R"sh(_millrace() {
  local subs flags valued current=${COMP_WORDS[COMP_CWORD]}
  _millrace_lookup "${COMP_WORDS[@]:1:COMP_CWORD-1}"
  COMPREPLY=()
  [[ " $valued " == *" ${COMP_WORDS[COMP_CWORD-1]} "* ]] && return
  [[ $current == -* ]] && subs=$flags
  read -r -d '' -a COMPREPLY < <(compgen -W "$subs" -- "$current") || true
}
complete -o default -F _millrace millrace
)sh";
}

std::string zsh_script(const std::vector<Node>& nodes) {
  return "#compdef millrace\n" + posix_lookup(nodes) + R"sh(_millrace() {
  local subs flags valued
  _millrace_lookup "${(@)words[2,CURRENT-1]}"
  [[ ${words[CURRENT]} == -* ]] && subs=$flags
  if [[ -z $subs || " $valued " == *" ${words[CURRENT-1]} "* ]]; then _files; else compadd -- ${=subs}; fi
}
if [[ ${funcstack[1]} == _millrace ]]; then _millrace "$@"; else compdef _millrace millrace; fi
)sh";
}

std::string fish_quote(std::string_view text) {
  std::string quoted = "'";
  for (const char c : text.substr(0, text.find('\n'))) {
    if (c == '\'' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + '\'';
}

std::string fish_script(const std::vector<Node>& nodes) {
  std::string paths;
  std::string rules;
  for (const Node& node : nodes) {
    paths += ' ' + fish_quote(node.path);
    const std::string rule = std::format("complete -c millrace -n '__millrace_at {}'", node.path);
    for (const Word& word : node.subcommands)
      rules += std::format("{} -f -a {} -d {}\n", rule, word.text, fish_quote(word.help));
    for (const Word& word : node.flags) {
      rules += std::format("{} -l {}{} -d {}\n", rule, word.text.substr(2), word.takes_value ? " -r" : "",
                           fish_quote(word.help));
    }
  }
  return std::format(R"(function __millrace_at
  set -l at millrace
  for word in (commandline -opc)[2..]
    contains -- "$at $word"{}; and set at "$at $word"
  end
  test "$at" = "$argv"
end
{})",
                     paths, rules);
}

const Command kCompletion(90, [](CLI::App& app) {
  const auto shell = std::make_shared<std::string>();
  CLI::App* command =
      app.add_subcommand("completion", "Print a script that completes commands and flags in a shell");
  command->add_option("SHELL", *shell, "Which shell")
      ->required()
      ->check(CLI::IsMember({"bash", "zsh", "fish"}));
  command->footer("Examples:\n  source <(millrace completion bash)\n  millrace completion fish | source");
  command->callback([&app, shell] {
    std::vector<Node> nodes;
    collect(app, "millrace", nodes);
    print(*shell == "bash" ? bash_script(nodes) : *shell == "zsh" ? zsh_script(nodes) : fish_script(nodes));
  });
});

}  // namespace
}  // namespace millrace::cli
