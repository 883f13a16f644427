#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>

#include "base/error.h"
#include "base/system.h"
#include "cli/command.h"
#include "import/import.h"

namespace millrace::cli {
namespace {

struct ProfileFlags {
  std::string model;
  std::string quantize;
  bool json = false;
  std::map<std::string, std::string> passed_on;
};

// Only millrace-worker has the kernels, and only this program can fetch and convert a model.
void profile(const ProfileFlags& flags) {
  std::optional<model::Quantization> quantization;
  if (!flags.quantize.empty()) quantization = model::parse_quantization(flags.quantize);
  std::vector<std::string> arguments{sibling_program("millrace-worker"), "profile"};
  for (const auto& [name, value] : flags.passed_on) {
    if (!value.empty()) arguments.push_back(name + "=" + value);
  }
  if (flags.json) arguments.emplace_back("--json");
  if (!fs::exists(flags.model) && model::builtin_shape(flags.model)) {
    arguments.push_back("--shape=" + flags.model);
    if (quantization) arguments.push_back("--quantize=" + flags.quantize);
  } else {
    arguments.push_back(fs::absolute(import::prepare_model(flags.model, quantization)));
  }
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& word) { return word.data(); });
  execv(argv[0], argv.data());
  throw Error("cannot start {}: {}", arguments[0], std::strerror(errno));
}

const Command kProfile(45, [](CLI::App& app) {
  const auto flags = std::make_shared<ProfileFlags>();
  CLI::App& command = *app.add_subcommand("profile", "Measure what a model's layers cost on this machine");
  command.add_option("model", flags->model, "A Hugging Face name, a folder, a GGUF file or a built-in shape")
      ->required();
  command.add_option("--quantize", flags->quantize, "f32, f16, q8_0 or q4_0");
  const auto pass_on = [&](const std::string& name, const std::string& description,
                           const std::string& alias = "") {
    return command.add_option(alias + name, flags->passed_on[name], description);
  };
  pass_on("--device", "cpu, cuda:0, ... (default: the first GPU, or the CPU)");
  pass_on("--threads", "Compute threads (default: one for each core)")->type_name("N");
  pass_on("--kv-type", "auto, f32, f16 or q8_0");
  pass_on("--duration", "About how long to measure (default: 5s)")->type_name("TIME");
  pass_on("--output", "Write DIR/TYPE/profile.json, for `plan --profiles DIR`", "-o,")->type_name("DIR");
  pass_on("--type", "The machine type that cluster files will call this (default: cpu, cuda, ...)")
      ->type_name("TYPE");
  command.add_flag("--json", flags->json, "Print the profile as JSON");
  command.footer(
      "Example:\n  millrace profile HuggingFaceTB/SmolLM2-135M-Instruct --quantize q8_0 -o profiles --type "
      "laptop");
  command.callback([flags] { profile(*flags); });
});

}  // namespace
}  // namespace millrace::cli
