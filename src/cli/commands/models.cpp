#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cli/cluster_text.h"
#include "cli/command.h"
#include "cli/model_flags.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

struct ModelsFlags {
  bench::ServerAddress address;
  std::string model;
  server::ModelSettings checked;  // The flags of `add` are checked here, and then sent as they were typed.
  bool json = false;
};

void list_models(const ModelsFlags& flags) {
  const Json models = parse_json(bench::Client(flags.address).get("/cluster"), "/cluster").at("models");
  if (flags.json) return print(dump_json({{"models", models}}) + '\n');
  print(models_table(models));
}

// The settings that were typed, as the body of /models/add takes them.
Json settings_in(const CLI::App& add) {
  Json settings = Json::object();
  for (const CLI::Option* option : add.parse_order()) {
    const std::string& name = option->get_single_name();
    if (name == "MODEL" || name == "url" || name == "api-key" || name == "ca-file" || name == "json")
      continue;
    if (name == "alias") {
      settings["aliases"] = option->results();
    } else {
      settings[name] = option->get_items_expected_max() == 0 ? Json(true) : Json(option->results().back());
    }
  }
  return settings;
}

void change_models(const ModelsFlags& flags, const char* path, const Json& settings, const char* outcome) {
  bench::ServerAddress address = flags.address;
  address.timeout_s = 86'400;  // The server is silent while it downloads.
  Json body = {{"model", flags.model}};
  body.update(settings);
  const std::string answer = bench::Client(address).post(path, dump_json(body));
  print(flags.json ? answer + '\n' : std::format("{}: {}\n", printable(flags.model), outcome));
}

const Command kModels(32, [](CLI::App& app) {
  const auto flags = std::make_shared<ModelsFlags>();
  CLI::App& models =
      *app.add_subcommand("models", "List, add or remove a running server's models")->require_subcommand(1);
  CLI::App& list = *models.add_subcommand("list", "Show each model, its state and its workers");
  CLI::App& add = *models.add_subcommand("add", "Serve one more model");
  CLI::App& remove =
      *models.add_subcommand("remove", "Stop serving a model once its open replies have ended");
  add.add_option("MODEL", flags->model, "As for `serve`; a path is on the server's machine")->required();
  remove.add_option("MODEL", flags->model, "As `list` shows it")->required();
  for (CLI::App* command : {&list, &add, &remove}) {
    add_server_flags(*command, flags->address);
    command->add_flag("--json", flags->json, "Print JSON");
  }
  add_model_flags(add, flags->checked);
  list.callback([flags] { list_models(*flags); });
  add.callback([flags, &add] {
    change_models(*flags, "/models/add", settings_in(add),
                  "added; its requests wait until the workers have loaded it");
  });
  remove.callback([flags] {
    change_models(*flags, "/models/remove", Json::object(), "removed; its open replies go on to their ends");
  });
  models.footer(
      "Examples:\n  millrace models add sentence-transformers/all-MiniLM-L6-v2\n  millrace models list");
});

}  // namespace
}  // namespace millrace::cli
