#include <unistd.h>
#include <nlohmann/json.hpp>

#include <csignal>
#include <iostream>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

struct ChatFlags {
  bench::ServerAddress address;
  std::vector<std::string> words;
  std::string model;
  std::string system;
  double temperature = 0.7;
  int max_tokens = 0;
};

volatile std::sig_atomic_t interrupted = 0;

// Makes control characters other than newlines and tabs printable, so that a reply cannot drive the terminal.
std::string harmless(std::string_view text) {
  std::string shown;
  for (std::size_t end = 0; (end = text.find_first_of("\n\t")) != std::string_view::npos;
       text.remove_prefix(end + 1))
    shown += printable(text.substr(0, end)) + text[end];
  return shown + printable(text);
}

void remark(std::string_view text) {
  const bool dim = isatty(STDERR_FILENO) != 0 && !environment("NO_COLOR");
  std::cerr << (dim ? "\033[2m" : "") << text << (dim ? "\033[0m\n" : "\n");
}

// Prints the reply as it comes. Ctrl-C ends it early.
std::string ask(const ChatFlags& flags, const Json& messages) {
  Json body = {{"model", flags.model},
               {"messages", messages},
               {"temperature", flags.temperature},
               {"stream", true},
               {"stream_options", {{"include_usage", true}}}};
  if (flags.max_tokens > 0) body["max_tokens"] = flags.max_tokens;
  std::string reply;
  std::string problem;
  std::vector<std::string> route;
  int tokens = 0;
  bool is_thinking = false;
  const auto read = [&](std::string_view event) {
    const Json chunk = parse_json(event, "the reply");
    if (chunk.contains("error")) throw Error("{}", bench::error_message(chunk));
    if (chunk.value("usage", Json()).is_object()) tokens = chunk["usage"].value("completion_tokens", 0);
    for (const Json& choice : chunk.value("choices", Json::array())) {
      route = choice.value("route", route);
      // Reasoning goes to standard error, and is left out of the history that later requests send.
      if (const Json reasoning = choice.value("/delta/reasoning_content"_json_pointer, Json());
          reasoning.is_string()) {
        std::cerr << harmless(reasoning.get<std::string>()) << std::flush;
        is_thinking = true;
      }
      const Json content = choice.value("/delta/content"_json_pointer, Json());
      if (!content.is_string() || content.get_ref<const std::string&>().empty()) continue;
      if (std::exchange(is_thinking, false)) std::cerr << "\n\n";
      reply += content.get<std::string>();
      print(harmless(content.get<std::string>()));
    }
  };

  const double start_s = monotonic_seconds();
  bench::Client client(flags.address);
  client.start("/v1/chat/completions", dump_json(body),
               {read, [&](const std::string& error) { problem = error; }});
  interrupted = 0;
  std::signal(SIGINT, [](int) { interrupted = 1; });
  while (client.open_streams() > 0 && interrupted == 0) client.poll(1);
  std::signal(SIGINT, SIG_DFL);
  if (!reply.empty()) print("\n");
  if (!problem.empty()) throw Error("{}", problem);
  if (tokens > 0) {
    remark(std::format("[{} tokens, {:.1f} a second{}{}]", tokens, tokens / (monotonic_seconds() - start_s),
                       route.empty() ? "" : ", through ", printable(join(route, " > "))));
  }
  return reply;
}

void run_chat(ChatFlags flags) {
  if (flags.model.empty()) flags.model = bench::Client(flags.address).first_model();
  Json opening = Json::array();
  if (!flags.system.empty()) opening.push_back({{"role", "system"}, {"content", flags.system}});
  Json history = opening;
  const auto say = [&](std::string_view text) {
    Json messages = history;
    messages.push_back({{"role", "user"}, {"content", text}});
    messages.push_back({{"role", "assistant"}, {"content", ask(flags, messages)}});
    history = std::move(messages);
  };
  if (!flags.words.empty()) return say(join(flags.words, " "));

  const bool terminal = isatty(STDIN_FILENO) != 0;
  if (terminal) remark(printable(flags.model) + ". /clear forgets the conversation; Ctrl-D leaves.");
  for (std::string line; (std::cerr << (terminal ? "> " : "")) && std::getline(std::cin, line);) {
    try {
      if (trim(line) == "/clear") {
        history = opening;
      } else if (!trim(line).empty()) {
        say(trim(line));
      }
    } catch (const Error& error) {
      if (!terminal) throw;
      remark(error.what());
    }
  }
}

const Command kChat(30, [](CLI::App& app) {
  const auto flags = std::make_shared<ChatFlags>();
  CLI::App& command = *app.add_subcommand("chat", "Talk to a running cluster");
  command.add_option("message", flags->words,
                     "Say this and leave; without it, each line of input is a message");
  add_server_flags(command, flags->address);
  command.add_option("--model", flags->model,
                     "The model to ask for (default: the first that the server lists)");
  command.add_option("--system", flags->system, "A system message");
  command.add_option("--temperature", flags->temperature, "0 is greedy")->capture_default_str();
  command.add_option("--max-tokens", flags->max_tokens, "The longest reply")->check(CLI::PositiveNumber);
  command.footer("Examples:\n  millrace chat\n  millrace chat --max-tokens 100 \"Why do mills have races?\"");
  command.callback([flags] { run_chat(*flags); });
});

}  // namespace
}  // namespace millrace::cli
