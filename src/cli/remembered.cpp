#include "cli/remembered.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace millrace::cli {

Json settings_of(const CLI::App& command) {
  Json settings = Json::object();
  for (const std::string& name : kSettings) {
    const CLI::Option& option = *command.get_option("--" + name);
    if (option.empty()) continue;
    const std::string value = option.results().back();
    std::error_code ignored;
    const bool may_be_file =
        name == "model" || name == "profiles" || name == "capacities" || name == "lengths";
    settings[name] = may_be_file && fs::exists(value, ignored) ? fs::absolute(value).string() : value;
  }
  return settings;
}

void recall_settings(CLI::App& command, const fs::path& plan, const std::vector<std::string>& names) {
  if (plan.empty() || lower(plan.extension().string()) == ".ini") return;
  Json json = parse_json(read_text(plan), plan.string());
  if (!json.contains("settings") || !json["settings"].is_object()) return;
  // The plan records its activation bits even if --activations was not given, so they are recalled whatever
  // the default is now.
  if (json.contains("activation_bits"))
    json["settings"].emplace("activations", Json(json["activation_bits"]));
  for (const std::string& name : names) {
    if (!json["settings"].contains(name)) continue;
    const Json& stored = json["settings"][name];
    const std::string value = stored.is_string() ? stored.get<std::string>() : dump_json(stored);
    CLI::Option& option = *command.get_option("--" + name);
    if (!option.empty()) {
      if (name == "model" && settings_of(command)[name] != value)
        log::warning("{} was made for {}", plan.string(), printable(value));
      continue;
    }
    try {
      option.add_result(value)->run_callback();
    } catch (const CLI::Error& error) {
      throw InputError("{}: settings: {}", plan.string(), printable(error.what()));
    }
    log::info("--{} {}, as in {}", name, printable(value), plan.string());
  }
}

}  // namespace millrace::cli
