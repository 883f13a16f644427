#pragma once

#include "cli/config_file.h"
#include "server/model_settings.h"

namespace millrace::cli {

// Adds every flag that applies to one model.
void add_model_flags(CLI::App& command, server::ModelSettings& model);

// Returns the settings that the server's other models inherit from its first model. Settings that suit only
// the first, such as its aliases and its draft model, are left out.
server::ModelSettings inherited_from(const server::ModelSettings& first);

// Returns `defaults` with a model's own settings on top. Throws InputError.
server::ModelSettings with_settings(server::ModelSettings defaults, const Settings& settings);

}  // namespace millrace::cli
