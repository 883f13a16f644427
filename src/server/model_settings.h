#pragma once

#include "api/models.h"
#include "coordinator/options.h"

namespace millrace::server {

inline constexpr int kMaxContextTokens = 1 << 24;

// The settings of one model, from the flags of `serve` or `models add`, or from a [[models]] table.
struct ModelSettings {
  std::string source;
  std::string name;  // What requests call it.
  std::vector<std::string> aliases;
  std::string quantize;
  std::string chat_template;
  api::PassageSettings passages;
  std::string draft;
  std::string draft_quantize;
  std::string draft_device = "cpu";
  int draft_threads = 0;         // 0 takes half of the cores, up to four.
  coordinator::Options cluster;  // A `context_tokens` of 0 stands for the model's own context.
  bool stays_on_hub = false;     // If the model is on the hub, its workers fetch it themselves.

  bool operator==(const ModelSettings&) const = default;
};

}  // namespace millrace::server
