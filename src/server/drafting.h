#pragma once

#include "coordinator/library.h"
#include "coordinator/model_spec.h"
#include "server/model_settings.h"

// A draft model runs in a worker of its own on the coordinator's machine. There it is close to the scheduler,
// which waits for its draft tokens. It also does not queue behind the stages that check them, and its crash
// cannot end the coordinator.
namespace millrace::server {

// A draft model that has been found, checked and hashed, with the arguments that start its worker.
struct OpenedDraft {
  std::shared_ptr<const coordinator::ModelSpec> spec;
  std::shared_ptr<const coordinator::Library> library;
  std::vector<std::string> worker_arguments;  // These lack --join, which the caller adds.
};

// Opens the model that `settings.draft` names. Throws InputError if it numbers its tokens otherwise than
// `target`, or if its device cannot be used.
OpenedDraft open_draft(const ModelSettings& settings, const model::ModelFile& target, int context_tokens);

}  // namespace millrace::server
