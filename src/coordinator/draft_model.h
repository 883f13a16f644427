#pragma once

#include <memory>

#include "coordinator/drafter.h"
#include "model/model_file.h"

namespace millrace::coordinator {

struct DraftOptions {
  std::string device = "cpu";
  int threads = 0;  // 0 chooses.

  bool operator==(const DraftOptions&) const = default;
};

// Throws InputError unless the two models number their tokens alike.
std::unique_ptr<Drafter> load_draft_model(const model::ModelFile& draft, const model::ModelFile& target,
                                          int context_tokens, const DraftOptions& options);

}  // namespace millrace::coordinator
