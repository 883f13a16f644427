// catalogue_check PUBLISHED.csv [--fit]
// Prints the catalogue's errors on the published results that are marked `check`, and exits with 1 if those
// for one stream miss the goal. With --fit it prints each family's figures instead, from the results that are
// marked `fit`.
#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <iostream>
#include <map>

#include "base/csv.h"
#include "cluster/costs.h"
#include "model/gguf_mixes.h"

namespace millrace {
namespace {

constexpr double kContextTokens = 128;  // About the mean, in these benchmarks.
constexpr double kMostMedianError = 0.15;
constexpr double kMostError = 0.35;

struct Published {
  cluster::Device device;
  cluster::Footprint model;
  double stream_rate = 0;
  double prompt_tokens = 0;
  double prompt_rate = 0;
};

cluster::Footprint footprint(const std::string& name, const std::string& type) {
  const model::Shape shape =
      type == "q4_k_m"
          ? model::in_gguf_mix(model::builtin_shape(name).value(), type)
          : model::builtin_shape(name, model::optional_quantization(type == "mxfp4" ? "" : type)).value();
  return cluster::footprint_of(shape, model::KvType::kF16, 4096);
}

// The estimate over the published rate, for one stream and for a prompt. The second is 1 if none was
// published.
std::array<double, 2> ratios(const Published& one) {
  const cluster::Profile profile = roofline(one.device, one.model);
  const double token_s =
      one.model.layers * (profile.decode.at(1) + profile.context_s_per_token * kContextTokens) +
      profile.head.at(1);
  const double prompt_s = one.model.layers * profile.prompt.at(one.prompt_tokens) + profile.head.at(1);
  return {1 / token_s / one.stream_rate,
          one.prompt_rate > 0 ? one.prompt_tokens / prompt_s / one.prompt_rate : 1};
}

// Least squares on logarithms, by coordinate descent. A figure that the results do not decide stays at its
// prior.
void fit(const std::string& family, std::vector<Published> results) {
  using Figures = std::array<double, 6>;
  constexpr Figures kPrior = {0.8, 0.6, 30e-6, 10e-6, 2, 2};
  const auto loss = [&](const Figures& figures) {
    double sum = figures[0] > 0.95 || figures[1] > 1 || figures[4] < 1 || figures[5] < 1 ? 1e9 : 0;
    for (std::size_t i = 0; i < figures.size(); ++i)
      sum += 1e-3 * std::pow(std::log(figures[i] / kPrior[i]), 2);
    for (Published& one : results) {
      one.device.memory_efficiency = figures[0];
      one.device.compute_efficiency = figures[1];
      one.device.overheads = {figures[2], figures[3], figures[4], figures[5]};
      for (const double ratio : ratios(one)) sum += std::pow(std::log(ratio), 2);
    }
    return sum;
  };
  Figures best = kPrior;
  for (int round = 0; round < 2000; ++round) {
    for (std::size_t i = 0; i < 2 * best.size(); ++i) {
      Figures trial = best;
      trial[i / 2] *= std::exp((i % 2 == 0 ? 1 : -1) * std::pow(0.5, round % 9));
      if (loss(trial) < loss(best)) best = trial;
    }
  }
  std::cout << std::format("{}: {{{:.2f}, {:.2f}, {{{:.0f}e-6, {:.0f}e-6, {:.1f}, {:.1f}}}}}\n", family,
                           best[0], best[1], best[2] * 1e6, best[3] * 1e6, best[4], best[5]);
}

bool check(const std::vector<Published>& results) {
  std::array<std::vector<double>, 2> errors;
  std::cout << "| Device | Model | Published tokens/s | Error, one stream | Error, prompt "
               "|\n|---|---|---|---|---|\n";
  for (const Published& one : results) {
    const auto [stream, prompt] = ratios(one);
    errors[0].push_back(std::abs(stream - 1));
    if (one.prompt_rate > 0) errors[1].push_back(std::abs(prompt - 1));
    std::cout << std::format("| {} | {} | {} | {:+.0f}% | {} |\n", one.device.name, one.model.typed_name(),
                             one.stream_rate, 100 * (stream - 1),
                             one.prompt_rate > 0 ? std::format("{:+.0f}%", 100 * (prompt - 1)) : "");
  }
  for (const int kind : {0, 1}) {
    std::ranges::sort(errors[kind]);
    std::cout << std::format("{} results for {}: median error {:.1f}%, worst {:.1f}%\n", errors[kind].size(),
                             kind == 0 ? "one stream" : "prompts",
                             100 * errors[kind][errors[kind].size() / 2], 100 * errors[kind].back());
  }
  return errors[0][errors[0].size() / 2] < kMostMedianError && errors[0].back() < kMostError;
}

}  // namespace
}  // namespace millrace

int main(int count, char** arguments) try {
  using namespace millrace;
  if (count < 2) throw std::runtime_error("usage: catalogue_check PUBLISHED.csv [--fit]");
  Csv csv(arguments[1]);
  csv.find_header({"family"});
  std::map<std::string, std::vector<Published>> families;
  std::vector<Published> held_out;
  for (const Csv::Row& row : csv.rows()) {
    const auto text = [&](const char* name) { return csv.text(row, csv.column({name})); };
    const auto number = [&](const char* name) { return csv.number(row, csv.column({name})); };
    (text("use") == "fit" ? families[text("family")] : held_out)
        .push_back({cluster::find_device(text("device")).value(), footprint(text("model"), text("type")),
                    number("stream_tokens_per_s"), number("prompt_tokens"), number("prompt_tokens_per_s")});
  }
  if (count == 2) return check(held_out) ? 0 : 1;
  for (const auto& [family, results] : families) fit(family, results);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
