#include "cli/config_file.h"

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "cluster/toml.h"

namespace millrace::cli {
namespace {

// The value of a key in kFileKeys is always a path. One in kPerhapsFileKeys is a path only if that file
// exists, since it may also name a model on the hub or something built in.
const std::vector<std::string> kFileKeys = {"api-keys", "batches", "plan", "tls-cert", "tls-key"};
const std::vector<std::string> kPerhapsFileKeys = {"source", "draft", "chat-template"};

std::string place_of(const toml::node& node, const fs::path& path) {
  return std::format("{}:{}", path.string(), node.source().begin.line);
}

Json value_of(const toml::node& node, const fs::path& path) {
  if (node.is_string()) return node.as_string()->get();
  if (node.is_boolean()) return node.as_boolean()->get();
  if (node.is_integer()) return node.as_integer()->get();
  if (node.is_floating_point()) return node.as_floating_point()->get();
  if (!node.is_array())
    throw InputError(
        "{}: a setting is a string, a number, true, false or a list; each model's table begins with "
        "[[models]]",
        place_of(node, path));
  Json list = Json::array();
  for (const toml::node& item : *node.as_array()) list.push_back(value_of(item, path));
  return list;
}

Settings settings_in(const toml::table& table, const fs::path& path, bool is_model) {
  Settings settings;
  for (const auto& [written, node] : table) {
    std::string key(written.str());
    std::ranges::replace(key, '_', '-');
    if (key == "models" && !is_model) continue;
    if (!settings.places.emplace(key, place_of(node, path)).second)
      throw InputError("{}: {} is set twice", place_of(node, path), printable(key));
    Json& value = settings.values[key] = value_of(node, path);
    if (!value.is_string()) continue;
    const std::string text = value;
    const fs::path beside = text.starts_with("~/") ? home_directory().string() + text.substr(1)
                                                   : (path.parent_path() / text).string();
    std::error_code absent;
    if (std::ranges::count(kFileKeys, key) > 0 ||
        (std::ranges::count(kPerhapsFileKeys, key) > 0 && fs::exists(beside, absent)))
      value = beside.string();
  }
  if (!is_model) return settings;
  const std::string source = table["source"].value_or("");
  if (source.empty())
    throw InputError("{}: a model needs a source, as in source = \"model.gguf\"", place_of(table, path));
  if (!settings.values.contains("name")) settings.values["name"] = source;
  return settings;
}

std::vector<const toml::table*> model_tables(const toml::table& root, const fs::path& path) {
  std::vector<const toml::table*> tables;
  const toml::node* models = root.get("models");
  if (models == nullptr) return tables;
  if (!models->is_array_of_tables())
    throw InputError("{}: each model's table begins with [[models]]", place_of(*models, path));
  for (const toml::node& model : *models->as_array()) tables.push_back(model.as_table());
  return tables;
}

void apply_setting(CLI::Option& option, const std::string& key, const Json& value) {
  if (option.get_items_expected_max() == 0) {
    if (!value.is_boolean()) throw CLI::ValidationError(key, "takes true or false");
    if (value == false) return;
    option.add_result(option.get_flag_value(key, {}));
  } else {
    for (const Json& item : value.is_array() ? value : Json::array({value})) {
      if (!item.is_string() && !item.is_number())
        throw CLI::ValidationError(key, "takes a string or a number");
      option.add_result(item.is_string() ? item.get<std::string>() : dump_json(item));
    }
  }
  if (!option.empty()) option.run_callback();
}

// Writes `text` to the file if it is valid TOML with `models` model tables, and otherwise throws Error. An
// edit can break the file if, say, the user wrote the models as an inline list.
void rewrite(const fs::path& path, const std::string& text, std::size_t models) {
  try {
    if (model_tables(cluster::parse_toml(text, path), path).size() == models) return write_file(path, text);
  } catch (const InputError& error) {
    // This error is about the edited text, which the user never saw, so it goes only to the debug log.
    log::debug("the changed text would be refused: {}", error.what());
  }
  throw Error("{} cannot be changed unless each model has a [[models]] table of its own", path.string());
}

}  // namespace

ConfigFile read_config(const fs::path& path) {
  const toml::table root = cluster::parse_toml(read_text(path, 1'000'000), path);
  ConfigFile config{settings_in(root, path, false)};
  for (const toml::table* table : model_tables(root, path))
    config.models.push_back(settings_in(*table, path, true));
  return config;
}

void apply_settings(CLI::App& command, const Settings& settings) {
  for (const auto& [key, value] : settings.values.items()) {
    const std::string place = settings.places.contains(key) ? settings.places.at(key) + ": " : "";
    const std::string flag = key == "aliases" ? "alias" : key;
    CLI::Option* option = command.get_option_no_throw("--" + flag);
    if (option == nullptr || option == command.get_help_ptr())
      throw InputError("{}{} has no setting '{}'; `millrace serve --help` lists them", place,
                       command.get_description(), printable(key.substr(0, 100)));
    try {
      apply_setting(*option, flag, value);
    } catch (const CLI::Error& error) {
      throw InputError("{}{}", place, printable(error.what()));
    }
  }
}

void add_model_to_config(const fs::path& path, const Json& settings) {
  std::string text = read_text(path);
  const std::size_t models = model_tables(cluster::parse_toml(text, path), path).size();
  text += text.empty() || text.ends_with('\n') ? "\n[[models]]\n" : "\n\n[[models]]\n";
  for (const auto& [key, value] : settings.items()) {
    // Paths are stored as absolute, because they are relative to the server's working folder, and
    // read_config() would resolve them against the file's folder.
    const bool may_be_path =
        std::ranges::count(kFileKeys, key) + std::ranges::count(kPerhapsFileKeys, key) > 0;
    std::error_code absent;
    const bool is_path = may_be_path && value.is_string() && fs::exists(value.get<std::string>(), absent);
    const Json stored = is_path ? Json(fs::absolute(value.get<std::string>()).string()) : value;
    text += std::format("{} = {}\n", key, dump_json(stored));
    if (key == "source" && stored != value && !settings.contains("name"))
      text += std::format("name = {}\n", dump_json(value));
  }
  rewrite(path, text, models + 1);
}

void remove_model_from_config(const fs::path& path, const std::string& name) {
  const std::string text = read_text(path);
  const toml::table root = cluster::parse_toml(text, path);
  const std::vector<const toml::table*> tables = model_tables(root, path);
  const auto found = std::ranges::find(tables, Json(name), [&](const toml::table* table) {
    return Json(settings_in(*table, path, true).values["name"]);
  });
  if (found == tables.end()) return;
  const std::size_t first_line = (*found)->source().begin.line;
  std::size_t last_line = first_line;
  for (const auto& [key, node] : **found)
    last_line = std::max<std::size_t>(last_line, node.source().end.line);
  std::vector<std::string> kept;
  for (std::size_t number = 1; const std::string_view line : split(text, '\n')) {
    if (number < first_line || number > last_line) kept.emplace_back(line);
    ++number;
  }
  rewrite(path, join(kept, "\n"), tables.size() - 1);
}

}  // namespace millrace::cli
