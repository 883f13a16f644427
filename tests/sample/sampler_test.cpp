#include "sample/sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/random.h"

namespace millrace::sample {
namespace {

Token pick(std::vector<float> logits, const Params& params, const Context& context = {}) {
  return choose(Logits(logits), params, context).token;
}

// The textbook way: sort, cut, normalise.
std::vector<double> expected_shares(const std::vector<float>& logits, const Params& params) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](Token token) { return logits[token]; });
  if (params.top_k > 0) order.resize(params.top_k);
  const auto weight = [&, top = logits[order[0]]](Token t) {
    return std::exp((logits[t] - top) / params.temperature);
  };
  std::erase_if(order, [&](Token token) { return weight(token) < params.min_p; });
  double total = 0;
  for (const Token token : order) total += weight(token);
  std::vector<double> shares(logits.size());
  double kept = 0;
  for (const Token token : order) {
    if (kept < params.top_p * total) kept += shares[token] = weight(token);
  }
  for (double& share : shares) share /= kept;
  return shares;
}

TEST(Sampler, DrawsAsSortingWould) {
  Random random(1);
  std::vector<float> logits(1301);
  for (float& logit : logits) logit = std::round(40 * std::pow(random.uniform(), 60)) / 4;  // Many ties.
  for (const Params& params :
       std::vector<Params>{{},
                           {.temperature = 0.5},
                           {.top_p = 0.6},
                           {.top_p = 0.01},
                           {.top_k = 7},
                           {.min_p = 0.1},
                           {.temperature = 2, .top_p = 0.8, .top_k = 20, .min_p = 0.2}}) {
    constexpr int kDraws = 10000;
    const auto shares = expected_shares(logits, params);
    std::vector<int> counts(logits.size());
    for (int i = 0; i < kDraws; ++i) ++counts[pick(logits, params, {.position = i})];
    for (std::size_t t = 0; t < logits.size(); ++t) {
      const double mean = shares[t] * kDraws;
      ASSERT_NEAR(counts[t], mean, mean == 0 ? 0 : 3 + 4.5 * std::sqrt(mean)) << "token " << t;
    }
  }
}

// The distribution is so flat that many draws fall past the likeliest tokens.
TEST(Sampler, DrawsFromTheTailAsSortingWould) {
  Random random(2);
  std::vector<float> logits(700);
  for (float& logit : logits) logit = std::round(12 * random.uniform()) / 8;
  for (const Params& params : std::vector<Params>{{}, {.top_p = 0.7}, {.min_p = 0.4}, {.top_k = 300}}) {
    constexpr int kDraws = 20000;
    const auto shares = expected_shares(logits, params);
    std::vector<int> counts(logits.size());
    for (int i = 0; i < kDraws; ++i) ++counts[pick(logits, params, {.position = i})];
    for (std::size_t t = 0; t < logits.size(); ++t) {
      const double mean = shares[t] * kDraws;
      ASSERT_NEAR(counts[t], mean, mean == 0 ? 0 : 3 + 4.5 * std::sqrt(mean)) << "token " << t;
    }
  }
}

TEST(Sampler, AShortlistNeverChangesTheChoiceAndMostlySettlesIt) {
  Random random(3);
  std::vector<float> logits(2000);
  for (float& logit : logits)
    logit = static_cast<float>(14 * std::pow(random.uniform(), 30) + random.uniform());
  std::vector<Token> listed(logits.size());
  std::iota(listed.begin(), listed.end(), 0);
  std::ranges::sort(listed, std::greater{}, [&](Token token) { return logits[token]; });
  const Token last = listed.back();
  listed.resize(kShortlistTokens);
  const std::vector<Token> history(listed.begin(), listed.begin() + 60);
  std::ranges::sort(listed);
  std::vector<float> values(listed.size());
  std::ranges::transform(listed, values.begin(), [&](Token token) { return logits[token]; });
  const std::vector<std::uint32_t> even(63, 0x55555555);

  struct Case {
    Params params;
    std::span<const std::uint32_t> allowed;
    int most_fetches;  // Of 200.
  };
  for (const auto& [params, allowed, most_fetches] :
       std::vector<Case>{{{.temperature = 0}, even, 0},
                         {{.temperature = 1.5}, {}, 20},
                         {{.top_p = 0.9}, {}, 0},
                         {{.temperature = 4, .top_p = 0.9}, {}, 199},
                         {{.min_p = 0.05}, {}, 0},
                         {{.top_k = 20, .presence_penalty = 1.5}, {}, 0},
                         {{.top_k = 100, .repetition_penalty = 90}, {}, 200},
                         {{.temperature = 0, .logit_bias = {{last, 50}}}, {}, 200},
                         {{}, even, 200}}) {
    const auto shares = expected_shares(logits, {.temperature = std::max(params.temperature, 0.1F)});
    Shortlist shortlist{listed, values, params.temperature};
    for (const Token token : listed) shortlist.share += static_cast<float>(shares[token]);
    int fetches = 0;
    for (int position = 0; position < 200; ++position) {
      std::vector<float> row;
      const Logits sent(shortlist, [&] { return ++fetches, std::span(row = logits); });
      const Context context{.position = position, .history = history, .allowed = allowed};
      ASSERT_EQ(choose(sent, params, context).token, pick(logits, params, context));
    }
    EXPECT_LE(fetches, most_fetches);
  }
}

TEST(Sampler, DependsOnSeedAndPositionAlone) {
  const std::vector<float> flat(50000);
  const Token token = pick(flat, {.seed = 1}, {.position = 5});
  EXPECT_NE(pick(flat, {.seed = 2}, {.position = 5}), token);
  EXPECT_NE(pick(flat, {.seed = 1}, {.position = 6}), token);
  EXPECT_EQ(pick(flat, {.seed = 1}, {.position = 5}), token);
}

TEST(Sampler, GreedyTakesTheFirstLargestAndSkipsNan) {
  std::vector<float> logits(2000, NAN);
  logits[5] = 1;
  logits[700] = logits[1999] = 3;
  EXPECT_EQ(pick(logits, {.temperature = 0}), 700);
}

TEST(Sampler, OnlyTheRepetitionPenaltyCountsThePrompt) {
  const std::vector<float> logits{4, 3.5, 3, 2.2};
  const std::vector<Token> history{0, 999, 1, 1, 2};
  const Context after_two{.history = history, .prompt_tokens = 2};
  const Context all_generated{.history = history};
  EXPECT_EQ(pick(logits, {.temperature = 0, .presence_penalty = 2}, after_two), 0);
  EXPECT_EQ(pick(logits, {.temperature = 0, .presence_penalty = 2}, all_generated), 3);
  EXPECT_EQ(pick(logits, {.temperature = 0, .repetition_penalty = 2}, after_two), 3);
  EXPECT_EQ(pick({0, 3.5, 3, 0}, {.temperature = 0, .frequency_penalty = 0.6}, after_two), 2);
  EXPECT_EQ(pick({0, 3.5, 3, 0}, {.temperature = 0, .presence_penalty = 0.6}, after_two), 1);
}

TEST(Sampler, TheMaskOutranksBias) {
  const std::vector<float> logits(70);
  const Params params{.logit_bias = {{3, 100}, {65, 50}, {-4, 1}, {70, 1}}};
  EXPECT_EQ(pick(logits, params), 3);
  const std::vector<std::uint32_t> allowed{0x1, 0, 0xffffffff};
  EXPECT_EQ(pick(logits, params, {.allowed = allowed}), 65);
  EXPECT_EQ(pick(logits, params, {.allowed = std::span(allowed).first(1)}), 0);
  EXPECT_THROW(pick(logits, params, {.allowed = std::span(allowed).subspan(1, 1)}), InputError);
  EXPECT_THROW(pick(logits, {.temperature = NAN}), InputError);
}

TEST(Sampler, LogprobsAreTheModelsOwn) {
  std::vector<float> logits{std::log(0.2F), std::log(0.5F), std::log(0.3F)};
  const Choice choice = choose(Logits(logits), {.temperature = 0, .logit_bias = {{0, 9}}, .logprobs = 2}, {});
  EXPECT_EQ(choice.token, 0);
  EXPECT_NEAR(choice.logprob, std::log(0.2), 1e-5);
  ASSERT_EQ(choice.alternatives.size(), 2U);
  EXPECT_EQ(choice.alternatives[0].token, 1);
  EXPECT_NEAR(choice.alternatives[1].logprob, std::log(0.3), 1e-5);
}

}  // namespace
}  // namespace millrace::sample
