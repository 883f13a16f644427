#pragma once

#include "model/config.h"
#include "model/family.h"
#include "model/hyperparameters.h"

// Most of today's families keep Llama's config keys and module names, and add a few of their own.
namespace millrace::model {

// The dimensions, the RoPE settings and the sliding window, as transformers 4 or 5 writes them.
void read_llama_config(const Config& config, Hyperparameters& model);

// A family with Llama's modules, and `more_layer_modules`.
Family llama_style(std::string_view name, const ModuleNames& more_layer_modules = {});

}  // namespace millrace::model
