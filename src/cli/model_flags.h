#pragma once

#include "api/models.h"
#include "cli/config_file.h"
#include "coordinator/draft_model.h"
#include "coordinator/options.h"

namespace millrace::cli {

inline constexpr int kMaxContextTokens = 1 << 24;

// The settings of one model, from the flags of `serve` or `models add`, or from a [[models]] table.
struct ModelFlags {
  std::string source;
  std::string name;  // What requests call it.
  std::vector<std::string> aliases;
  std::string quantize;
  std::string chat_template;
  api::PassageSettings passages;
  std::string draft;
  std::string draft_quantize;
  coordinator::DraftOptions drafting;
  coordinator::Options cluster;  // With a context of 0 for the model's own.
  bool stays_on_hub = false;     // If the model is on the hub, its workers fetch it themselves.

  // The flags of another model of the same server. What suits only this model is left out.
  [[nodiscard]] ModelFlags for_other() const;
  // These flags with a model's own settings on top. Throws InputError.
  [[nodiscard]] ModelFlags with(const Settings& settings) const;
  bool operator==(const ModelFlags&) const = default;
};

// Adds every flag that applies to one model.
void add_model_flags(CLI::App& command, ModelFlags& flags);

}  // namespace millrace::cli
