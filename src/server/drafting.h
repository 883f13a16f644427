#pragma once

#include "coordinator/library.h"
#include "coordinator/model_spec.h"
#include "server/model_settings.h"

// A draft model runs in a worker of its own on the coordinator's machine. It is then beside the scheduler
// that waits for its guesses, takes no turns with the stages that check them, and cannot end the coordinator.
namespace millrace::server {

struct OpenedDraft {
  std::shared_ptr<const coordinator::ModelSpec> spec;
  std::shared_ptr<const coordinator::Library> library;
  std::vector<std::string> worker_arguments;  // All but the address to join.
};

// Opens the model that `settings.draft` names. Throws InputError if it numbers its tokens otherwise than
// `target`, or if its device cannot be used.
OpenedDraft open_draft(const ModelSettings& settings, const model::ModelFile& target, int context_tokens);

}  // namespace millrace::server
