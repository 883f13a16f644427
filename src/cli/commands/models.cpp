#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cli/command.h"
#include "cli/passage_flags.h"
#include "cli/server_flags.h"
#include "cli/table.h"

namespace millrace::cli {
namespace {

struct ModelsFlags {
  bench::ServerAddress address;
  std::string model;
  std::string quantize;
  api::PassageSettings passages;
  bool json = false;
};

void list_models(const ModelsFlags& flags) {
  const Json models = parse_json(bench::Client(flags.address).get("/cluster"), "/cluster").at("models");
  if (flags.json) return print(dump_json({{"models", models}}) + '\n');
  std::vector<TableRow> rows = {{"MODEL", "KIND", "STATE", "WORKERS", ""}};
  for (const Json& model : models) {
    TableRow& row = rows.emplace_back();
    for (const char* key : {"model", "kind", "state"}) row.push_back(printable(model.value(key, "")));
    row.push_back(printable(join(model.at("workers").get<std::vector<std::string>>(), ", ")));
    row.push_back(printable(model.value("detail", "")));
  }
  print(table(rows));
}

void change_models(const ModelsFlags& flags, const char* path, const char* outcome) {
  bench::ServerAddress address = flags.address;
  address.timeout_s = 86'400;  // The server is silent while it downloads.
  const std::string answer = bench::Client(address).post(
      path, dump_json({{"model", flags.model},
                       {"quantize", flags.quantize},
                       {"truncate_embeddings", flags.passages.truncates},
                       {"allow_raw_token_ids", flags.passages.takes_raw_tokens}}));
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
  add.add_option("--quantize", flags->quantize, "As for `serve`");
  add_passage_flags(add, flags->passages);
  remove.add_option("MODEL", flags->model, "As `list` shows it")->required();
  for (CLI::App* command : {&list, &add, &remove}) {
    add_server_flags(*command, flags->address);
    command->add_flag("--json", flags->json, "Print JSON");
  }
  list.callback([flags] { list_models(*flags); });
  add.callback([flags] {
    change_models(*flags, "/models/add", "added; its requests wait until the workers have loaded it");
  });
  remove.callback(
      [flags] { change_models(*flags, "/models/remove", "removed; its open replies go on to their ends"); });
  models.footer(
      "Examples:\n  millrace models add sentence-transformers/all-MiniLM-L6-v2\n  millrace models list");
});

}  // namespace
}  // namespace millrace::cli
