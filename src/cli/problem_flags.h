#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/program.h"
#include "plan/problem.h"
#include "sim/simulate.h"

namespace millrace::cli {

// The flags with which `plan` and `simulate` name a cluster, a model and a workload.
struct ProblemFlags {
  struct Inputs {
    plan::Problem problem;
    std::vector<plan::Lengths> lengths;  // Empty without --lengths.
  };

  void add_to(CLI::App& command);

  [[nodiscard]] std::optional<sim::Drafts> drafts() const;
  [[nodiscard]] Inputs read() const;  // For the only model.
  [[nodiscard]] Inputs read(const std::string& model) const;
  // Lines that each name one least change which would make the problem's model fit.
  [[nodiscard]] std::string ways_to_fit(plan::Problem problem, std::uint64_t short_bytes) const;

  plan::ProblemFiles files;
  std::vector<std::string> models;
  std::string kv_type = "f16";
  std::string quantize;
  fs::path lengths;
  std::optional<double> draft_acceptance;
  std::string draft_time;
  int context = 0;
  int activation_bits = 16;
};

}  // namespace millrace::cli
