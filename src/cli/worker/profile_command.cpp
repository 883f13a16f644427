#include "profile_command.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "base/units.h"
#include "engine/devices.h"
#include "model/model_file.h"
#include "worker/costs.h"

namespace millrace::cli {
namespace {

struct ProfileFlags {
  std::string gguf;
  std::string shape;
  std::string quantize;
  std::string device;
  int threads = 0;
  std::string kv_type = "auto";
  std::string duration = "5s";
  std::string output;
  std::string type;
  bool json = false;
};

model::Shape shape_of(const ProfileFlags& flags) {
  if (flags.shape.empty()) return model::ModelFile(flags.gguf).shape();
  const auto shape = model::builtin_shape(flags.shape, model::optional_quantization(flags.quantize));
  if (!shape) throw InputError("'{}' is not a built-in shape", printable(flags.shape));
  return *shape;
}

std::string describe(const cluster::Profile& profile, const engine::Costs& costs, int layers) {
  std::string text =
      std::format("{} on {}\n\n{:>8}{:>16}{:>16}{:>12}{:>26}\n", printable(profile.model), profile.device,
                  "tokens", "decode, a layer", "prompt, a layer", "head", "decode tokens/s, whole");
  for (const auto& [tokens, seconds] : costs.decode) {
    const double head_s = engine::head_seconds(costs, tokens);
    text += std::format("{:>8}{:>16}{:>16}{:>12}{:>26.0f}\n", tokens, format_seconds(seconds),
                        format_seconds(profile.prompt.at(tokens)), format_seconds(head_s),
                        tokens / (layers * seconds + head_s));
  }
  return text + std::format(
                    "\n1000 tokens of context add {} in a layer to each decoded token, and {} to each prompt "
                    "token.\n",
                    format_seconds(1000 * costs.decode_context_s),
                    format_seconds(1000 * costs.prompt_context_s));
}

void profile(const ProfileFlags& flags) {
  const engine::Device device =
      flags.device.empty() ? engine::list_devices().front() : engine::find_device(flags.device);
  const std::string type = flags.type.empty() ? device.name.substr(0, device.name.find(':')) : flags.type;
  if (type.find('/') != std::string::npos || type.starts_with('.')) {
    throw InputError("--type names one folder, so it cannot be '{}'", printable(type));
  }
  const engine::MeasureOptions options{device.name, flags.threads > 0 ? flags.threads : usable_cores(),
                                       model::parse_kv_type(flags.kv_type),
                                       parse_seconds(flags.duration, "--duration")};
  if (options.seconds > 600) throw InputError("--duration is at most 10min, not {}", flags.duration);
  const model::Shape shape = shape_of(flags);

  const engine::Costs costs = engine::measure(shape, options);
  cluster::Profile profile = worker::profile_of(costs);
  profile.model = std::format("{} {}", shape.name, shape.weight_type);
  profile.device =
      std::format("{}{} ({})", device.description,
                  device.gpu ? "" : std::format(", --threads {}", options.threads), device.kernels);
  std::string text = describe(profile, costs, shape.layers);
  if (!flags.output.empty()) {
    const fs::path folder = fs::path(flags.output) / type;
    cluster::write_profile(folder, profile);
    text += std::format("Wrote {}; a cluster file uses it as device = \"{}\".\n",
                        (folder / cluster::kProfileFile).string(), type);
  }
  print(flags.json ? dump_json(cluster::profile_to_json(profile)) + "\n" : text);
}

}  // namespace

void add_profile(CLI::App& app) {
  const auto flags = std::make_shared<ProfileFlags>();
  CLI::App& command =
      *app.add_subcommand("profile", "Measure a GGUF's layers; see `millrace profile --help`");
  CLI::App& model = *command.add_option_group("model")->require_option(1);
  model.add_option("GGUF", flags->gguf, "The model's file");
  model.add_option("--shape", flags->shape, "A built-in shape instead");
  command.add_option("--quantize", flags->quantize, "The built-in shape's type");
  command.add_option("--device", flags->device);
  command.add_option("--threads", flags->threads)->check(CLI::Range(1, 512));
  command.add_option("--kv-type", flags->kv_type);
  command.add_option("--duration", flags->duration);
  command.add_option("-o,--output", flags->output);
  command.add_option("--type", flags->type);
  command.add_flag("--json", flags->json);
  command.callback([flags] { profile(*flags); });
}

}  // namespace millrace::cli
