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
  std::map<std::string, std::string> places;  // Where each was written, for messages. It may lack some.
};

struct ConfigFile {
  Settings server;
  std::vector<Settings> models;
};

// Paths in the result are as the server must open them, so one that was relative starts at the file's folder.
// A model keeps the "name" that was written as its source. Throws InputError naming the line and the cause.
ConfigFile read_config(const fs::path& path);

// Gives the command's flags these values, as if they had been typed. Throws InputError naming the place.
void apply_settings(CLI::App& command, const Settings& settings);

// These rewrite the file with one model more or less, and keep the rest of its text. They throw Error.
void add_model_to_config(const fs::path& path, const Json& settings);
void remove_model_from_config(const fs::path& path, const std::string& name);

}  // namespace millrace::cli
