#include <gtest/gtest.h>

#include "base/error.h"
#include "base/system.h"
#include "engine/devices.h"
#include "engine/gather_plan.h"
#include "engine/measure.h"
#include "engine/stage.h"
#include "engine/timed.h"
#include "random_model.h"

namespace millrace::engine::testing {
namespace {

TEST(Engine, RefusesBadEntriesAndChangesNothing) {
  const RandomModel model(Kind::kLlama, GGML_TYPE_F32);
  Stage stage(model.source(), {.layers = {0, 2}, .kv_blocks = 4});
  const auto tokens = random_tokens(100, 1);
  logits_of(stage, {entry_of(1, tokens, 0, 5)});
  const std::vector<Token> foreign{211, -1};
  const std::vector<float> row(128);
  std::vector<float> broken(128);
  broken.back() = NAN;
  const std::vector<Entry> bad{
      entry_of(1, tokens, 6, 7),
      entry_of(1, tokens, 5, 100),
      entry_of(9, tokens, 0, 1),
      {2, 0, 0},
      {2, -1, 1, 0, std::span(tokens).first(1)},
      {2, 0x7fffffff, 1, 0, std::span(tokens).first(1)},
      {2, 0, 2, 0, std::span(tokens).first(1)},
      {2, 0, 1, 0, std::span(foreign).first(1)},
      {2, 0, 1, 0, std::span(foreign).last(1)},
      {2, 0, 1, 0, std::span(tokens).first(1), {}, 2},
      {2, 0, 1, 2, {}, row},
      {2, 0, 2, 1, {}, row},
      {2, 0, 1, 1, {}, broken},
      {1, 5, 1, 1, {}, row},
  };
  for (const Entry& entry : bad) {
    EXPECT_THROW(logits_of(stage, {entry_of(9, tokens, 0, 3), entry}), InputError) << &entry - bad.data();
  }
  EXPECT_THROW(stage.fork(1, 1, 1), InputError);
  EXPECT_THROW(stage.fork(2, 1, 6), InputError);
  EXPECT_EQ(stage.free_blocks(), 3);
  EXPECT_EQ(stage.length(1), 5);
  EXPECT_EQ(stage.length(9), 0);
}

TEST(Engine, RefusesBadOptions) {
  const RandomModel model(Kind::kLlama, GGML_TYPE_F32);
  for (const Options& options : std::vector<Options>{{{0, 4}, "cpu", 1, 1},
                                                     {{2, 2}, "cpu", 1, 1},
                                                     {{0, 3}, "abacus:0", 1, 1},
                                                     {{0, 3}, "cpu", 0, 1},
                                                     {{0, 3}, "cpu", 1, 0}}) {
    EXPECT_THROW(Stage(model.source(), options), InputError);
  }
  EXPECT_EQ(parse_kv_type(" Q8_0"), KvType::kQ8);
  EXPECT_THROW(parse_kv_type("q4"), InputError);
}

TEST(Engine, ListsTheCpuLast) {
  const Device cpu = list_devices().back();
  EXPECT_EQ(cpu.name, "cpu");
  EXPECT_GT(cpu.free_bytes, 0U);
  EXPECT_LE(cpu.free_bytes, cpu.total_bytes);
}

TEST(BlockTable, NeverTakesMoreThanItSaidAndLeaksNothing) {
  BlockTable table(40);
  Random random(1);
  for (int step = 0; step < 20000; ++step) {
    const SequenceId id = random.below(8);
    const BlockTable::Sequence* sequence = table.find(id);
    const BlockTable::Sequence* parent = table.find(random.below(8));
    if (random.below(8) == 0) {
      table.release(id);
    } else if (sequence == nullptr && parent != nullptr) {
      table.fork(id, *parent, random.below(parent->length + 1));
    } else {
      const int length = sequence == nullptr ? 0 : sequence->length;
      const Entry entry{id, random.below(4) == 0 ? static_cast<int>(random.below(length + 1)) : length,
                        static_cast<int>(1 + random.below(40))};
      const int before = table.free_blocks();
      const int needed = table.blocks_needed(entry);
      if (needed > before) continue;
      table.write(entry);
      ASSERT_EQ(std::max(0, before - table.free_blocks()), needed);
    }
  }
  for (SequenceId id = 0; id < 8; ++id) table.release(id);
  EXPECT_EQ(table.free_blocks(), 40);
}

TEST(GatherPlan, TakesTwoCallsHoweverManyTheStreamsAndKeepsALongOneApart) {
  const std::vector<std::int32_t> blocks(1000);
  Pass pass;
  for (int i = 0; i < 200; ++i) pass.push_back({i, 1, i == 7 ? 15000 : i, 0, blocks});
  for (int i = 0; i < 20; ++i) pass.push_back({200 + 5 * i, 5, i, 0, blocks});
  const auto calls = plan_attention(pass);
  ASSERT_EQ(calls.size(), 2U);
  EXPECT_EQ(calls[0].streams, 199);
  EXPECT_EQ(calls[0].stream_blocks, 16);
  EXPECT_EQ(calls[1].queries, 101);
}

TEST(TimedEngine, WaitsCountsBlocksAndSaysWhatItIs) {
  const auto engine =
      make_timed({{0, 2}, 2, 8, 16, 4, [](std::span<const Entry> batch) { return 0.01 * batch.size(); }});
  const auto tokens = random_tokens(20, 1);
  const double start = monotonic_seconds();
  const auto logits = logits_of(*engine, {entry_of(1, tokens, 0, 20), entry_of(2, tokens, 0, 1)});
  EXPECT_GE(monotonic_seconds() - start, 0.02);
  EXPECT_EQ(logits[0].size(), 20U * 16);
  EXPECT_EQ(engine->free_blocks(), 1);
  EXPECT_TRUE(engine->kernels().starts_with("timed"));
}

TEST(Measure, GivesRisingCurvesForEachKindFromTheShapeAlone) {
  for (const Kind kind : {Kind::kLlama, Kind::kMixture, Kind::kGpt2}) {
    RandomModel model(kind, GGML_TYPE_Q8_0);
    model.shape.layer_bytes.assign(3, 200'000);
    model.shape.embedding_bytes = 600'000;
    const Costs costs = measure(model.shape, {.seconds = 0.2});
    for (const auto& curve : {costs.decode, costs.prompt, costs.head}) {
      ASSERT_GE(curve.size(), 2U);
      EXPECT_EQ(curve[0].tokens, 1);
      EXPECT_GT(curve[0].seconds, 0);
      EXPECT_TRUE(std::ranges::is_sorted(curve, {}, &Timing::seconds));
    }
    EXPECT_DOUBLE_EQ(layer_seconds(costs, {.decode_tokens = 4}), costs.decode[1].seconds);
    EXPECT_GT(costs.jitter, 0);
  }
}

}  // namespace
}  // namespace millrace::engine::testing
