#pragma once

#include <set>

#include "api/options.h"
#include "cli/model_flags.h"
#include "wire/address.h"

namespace millrace::cli {

// The settings of `serve`, from its command line and its --config file.
struct ServeFlags {
  fs::path config;
  std::set<std::string> typed;       // The flags on the command line, which the file does not override.
  std::vector<std::string> sources;  // The models on the command line.
  // The model settings that were given outside any [[models]] table. The first model starts from these.
  server::ModelSettings first;
  wire::Address listen{"127.0.0.1", 7070};
  int workers = 1;
  int wait_for = 0;
  int threads = 0;
  std::string memory;
  std::string kv_disk;
  std::string kv_max_age;
  std::string max_wait = "150s";
  api::Options api;

  // resolve() fills these in.
  std::vector<server::ModelSettings> models;
  coordinator::PoolOptions pool;
};

void add_serve_flags(CLI::App& command, ServeFlags& flags);

// Adds the file's settings to those of the command line, and checks them all. Throws InputError.
ServeFlags resolve(ServeFlags flags);

}  // namespace millrace::cli
