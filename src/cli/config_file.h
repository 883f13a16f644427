#pragma once

#include <map>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "cli/program.h"

// The file of `serve --config`: TOML whose keys are the flags' names, with a [[models]] table for each model.
namespace millrace::cli {

// Some flags' values by the flags' names.
struct Settings {
  Json values = Json::object();
  // The file and line of each setting, for error messages. Some settings may have none.
  std::map<std::string, std::string> places;
};

// The contents of a --config file: the server's settings, and those of each model.
struct ConfigFile {
  Settings server;
  std::vector<Settings> models;
};

// Reads the file, and resolves relative paths in it against the file's folder. A model without a "name" is
// named after its source as that was written. Throws InputError naming the line and the cause.
ConfigFile read_config(const fs::path& path);

// Gives the command's flags these values, as if they had been typed. Throws InputError naming the place.
void apply_settings(CLI::App& command, const Settings& settings);

// These two functions add or remove one [[models]] table, and keep the rest of the file's text. They throw
// Error.
void add_model_to_config(const fs::path& path, const Json& settings);
void remove_model_from_config(const fs::path& path, const std::string& name);

}  // namespace millrace::cli
