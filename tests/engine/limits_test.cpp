#include <gtest/gtest.h>

#include "base/error.h"
#include "base/system.h"
#include "engine/devices.h"
#include "engine/layer_samples.h"
#include "engine/measure.h"
#include "engine/timed.h"
#include "random_model.h"

namespace millrace::engine::testing {
namespace {

TEST(Engine, RefusesBadEntriesAndChangesNothing) {
  const auto loaded = load(random_model(Kind::kLlama, GGML_TYPE_F32), {.layers = {0, 2}, .kv_blocks = 4});
  Engine& stage = *loaded;
  const auto tokens = random_tokens(100, 1);
  logits_of(stage, {entry_of(1, tokens, 0, 5)});
  const std::vector<Token> foreign{211, -1};
  const std::vector<float> row(128);
  const auto one = std::span(tokens).first(1);
  std::vector<float> broken(128);
  broken.back() = NAN;
  const std::vector<BatchEntry> bad{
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
      {2, 0, 1, 2, one, row},
      {2, 0, 2, 1, std::span(tokens).first(2), row},
      {2, 0, 1, 1, one, broken},
      {1, 5, 1, 1, one, row},
      {1, 1, 1, 0, one, {}, 0, 1},
      {2, 6, 1, 0, one, {}, 0, 1},
      {2, 1, 1, 0, one, {}, 0, 7},
      {2, 0, 1, 0, one, {}, 0, 0, {1, 0, 0}},
  };
  for (const BatchEntry& entry : bad) {
    EXPECT_THROW(logits_of(stage, {entry_of(9, tokens, 0, 3), entry}), InputError) << &entry - bad.data();
  }
  EXPECT_EQ(stage.free_blocks(), 3);
  EXPECT_THROW(logits_of(stage, {entry_of(9, tokens, 1, 2)}), InputError);
  EXPECT_NO_THROW(logits_of(stage, {entry_of(1, tokens, 5, 6)}));
}

TEST(Engine, RefusesBadOptions) {
  const auto model = random_model(Kind::kLlama, GGML_TYPE_F32);
  for (const Options& options : std::vector<Options>{{{0, 4}, "cpu", 1, 1},
                                                     {{2, 2}, "cpu", 1, 1},
                                                     {{0, 3}, "abacus:0", 1, 1},
                                                     {{0, 3}, "cpu", 0, 1},
                                                     {{0, 3}, "cpu", 1, 0}}) {
    EXPECT_THROW(load(model, options), InputError);
  }
  EXPECT_EQ(model::parse_kv_type(" Q8_0"), KvType::kQ8);
  EXPECT_THROW(model::parse_kv_type("q4"), InputError);
}

TEST(Engine, ListsTheCpuLast) {
  const Device cpu = find_device(list_devices().back().name);
  EXPECT_EQ(cpu.name, "cpu");
  EXPECT_GT(cpu.free_bytes, 0U);
  EXPECT_LE(cpu.free_bytes, cpu.total_bytes);
}

TEST(Engine, ANewSequenceWaitsForAPlace) {
  const auto stage =
      load(random_model(Kind::kLlama, GGML_TYPE_F32), {.layers = {0, 3}, .kv_blocks = 9, .sequences = 2});
  const auto tokens = random_tokens(2, 1);
  logits_of(*stage, {entry_of(1, tokens, 0, 1), entry_of(2, tokens, 0, 1)});
  EXPECT_TRUE(stage->has_room(std::vector{entry_of(2, tokens, 1, 2)}));
  EXPECT_FALSE(stage->has_room(std::vector{entry_of(3, tokens, 0, 1)}));
  stage->release(1);
  EXPECT_TRUE(stage->has_room(std::vector{entry_of(3, tokens, 0, 1)}));
}

TEST(TimedEngine, WaitsCountsBlocksAndSaysWhatItIs) {
  const auto engine = make_timed({{0, 2}, 2, {0, 8, 0}, 16, 4, 2, [](std::span<const BatchEntry> batch) {
                                    return 0.01 * batch.size();
                                  }});
  const auto tokens = random_tokens(20, 1);
  const double start = monotonic_seconds();
  const auto logits = logits_of(*engine, {entry_of(1, tokens, 0, 20), entry_of(2, tokens, 0, 1)});
  EXPECT_GE(monotonic_seconds() - start, 0.02);
  EXPECT_EQ(logits[0].size(), 20U * 16);
  EXPECT_EQ(engine->free_blocks(), 1);
  EXPECT_TRUE(engine->kernels().starts_with("timed"));
}

TEST(Measure, SamplesEachKindOfLayerForTheWorkOfAllItsLike) {
  model::Shape shape =
      model::builtin_shape("qwen3.5-35b-a3b").value();  // NOLINT(bugprone-unchecked-optional-access)
  for (model::Tensor& tensor : shape.tensors) {
    if (tensor.name == "blk.8.ffn_down_exps.weight") tensor.type = GGML_TYPE_BF16;
  }
  const auto samples = choose_samples(shape, cluster::footprint_of(shape, KvType::kAuto, 8192), 1);
  ASSERT_EQ(samples.size(), 3U);
  EXPECT_EQ(samples[0].layers.begin % 4, 3);  // Full attention.
  EXPECT_NEAR(samples[0].attention, shape.layers, 1e-6);
  EXPECT_NE(samples[1].layers.begin % 4, 3);
  EXPECT_EQ(samples[2].layers, (LayerRange{8, 9}));
  EXPECT_NEAR(samples[1].work / samples[2].work, 29, 1e-6);
  EXPECT_NEAR(samples[0].work + samples[1].work + samples[2].work, shape.layers, 1e-6);
}

TEST(Measure, TimesTheLastLayersAttentionIfNoOtherLayerHasAny) {
  model::Shape shape =
      model::builtin_shape("qwen3.5-35b-a3b").value();  // NOLINT(bugprone-unchecked-optional-access)
  shape.layers = 4;
  std::erase_if(shape.tensors, [&](const model::Tensor& tensor) {
    return tensor.name.starts_with("blk.") && std::stoi(tensor.name.substr(4)) >= shape.layers;
  });
  shape.keys.set_integer(shape.traits.architecture + ".block_count", shape.layers);
  shape = model::examine(shape.keys, shape.tensors, shape.vocabulary);
  const auto samples = choose_samples(shape, cluster::footprint_of(shape, KvType::kAuto, 8192), 1);
  EXPECT_EQ(samples.back().layers, (LayerRange{3, 4}));
  EXPECT_NEAR(samples.back().attention, shape.layers, 1e-6);
  EXPECT_EQ(samples.back().work, 0);
}

TEST(Measure, GivesRisingCurvesForEachKindFromTheShapeAlone) {
  for (const Kind kind : {Kind::kLlama, Kind::kMixture, Kind::kGpt2}) {
    const Costs costs = measure(random_model(kind, GGML_TYPE_Q8_0).shape(), {.seconds = 0.2});
    for (const auto& curve : {costs.decode, costs.prompt, costs.head}) {
      ASSERT_GE(curve.size(), 2U);
      EXPECT_EQ(curve[0].tokens, 1);
      EXPECT_GT(curve[0].seconds, 0);
      EXPECT_TRUE(std::ranges::is_sorted(curve, {}, &Timing::seconds));
    }
    EXPECT_EQ(costs.decode[1].tokens, 4);
    EXPECT_GT(costs.jitter, 0);
  }
}

}  // namespace
}  // namespace millrace::engine::testing
