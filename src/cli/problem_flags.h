#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/conversation_flags.h"
#include "plan/problem.h"
#include "sim/simulate.h"

namespace millrace::cli {

// The flags with which `plan` and `simulate` name a cluster, a model and a workload.
struct ProblemFlags {
  // A planning problem, with the request lengths to simulate it with.
  struct Inputs {
    plan::Problem problem;
    std::vector<plan::Lengths> lengths;  // Empty without --lengths or --conversations.
    std::vector<sim::Conversation> conversations;
  };

  void add_to(CLI::App& command);

  [[nodiscard]] std::optional<sim::Drafts> drafts() const;
  // Whether the flags give Helix's inputs: an .ini cluster file or --capacities. These describe the system in
  // the Helix paper, so the paper's settings become the defaults.
  [[nodiscard]] bool is_helix() const;
  // Reads the problem of the only --model. Without --context, the context is the one that `serve` would
  // choose, or if a `layout` is given, the longest that the layout holds.
  [[nodiscard]] Inputs read(plan::Objective objective, const fs::path& layout) const;
  // Reads the problem of one model. Unless --context is given, its context is `context_tokens`, or the
  // model's own if that is shorter.
  [[nodiscard]] Inputs read(const std::string& model, int context_tokens) const;
  // Reads the only --model as a problem that has no machines.
  [[nodiscard]] Inputs read_model() const;
  // Returns advice with a line for each small change that would by itself make the model fit.
  [[nodiscard]] std::string ways_to_fit(plan::Problem problem, std::uint64_t short_bytes) const;

  plan::ProblemFiles files;
  std::vector<std::string> models;
  std::string kv_type = "auto";
  std::string quantize;
  fs::path lengths;
  ConversationFlags conversations;
  std::optional<double> draft_acceptance;
  std::string draft_time;
  int context = 0;
  int activation_bits = 0;  // 0 unless it is given.

 private:
  [[nodiscard]] const std::string& only_model() const;
};

}  // namespace millrace::cli
