#include "engine/engine.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "base/error.h"
#include "engine/devices.h"
#include "random_model.h"

namespace millrace::engine::testing {
namespace {

// Where a stage computes: the CPU with one set of kernels, or a GPU.
struct Place {
  std::string device;
  std::string kernels;

  [[nodiscard]] bool own_kernels() const { return device == "cpu" && kernels != "ggml"; }
  [[nodiscard]] bool own_matrices() const { return own_kernels() && kernels != "portable"; }
};

std::vector<Place> places() {
  std::vector<Place> found;
  for (const char* kernels : {"avx512", "avx512bw", "avxvnni", "avx2", "neon", "portable", "ggml"})
    found.push_back({"cpu", kernels});
  for (const Device& device : list_devices()) {
    if (device.gpu) found.push_back({device.name, "ggml"});
  }
  return found;
}

std::unique_ptr<Engine> make(const model::ModelFile& model, const Place& place, LayerRange layers = {0, 3},
                             KvType kv = KvType::kAuto, int threads = 1) {
  setenv("MILLRACE_KERNELS", place.kernels.c_str(), 1);
  auto stage = load(model, Options{layers, place.device, threads, 128, kv});
  unsetenv("MILLRACE_KERNELS");
  return stage;
}

std::vector<float> whole_run(const model::ModelFile& model, const Place& place,
                             const std::vector<Token>& tokens, KvType kv = KvType::kAuto) {
  return logits_of(*make(model, place, {0, 3}, kv), {entry_of(1, tokens, 0, tokens.size())})[0];
}

std::span<const float> rows(const std::vector<float>& logits, int begin, int end) {
  return std::span(logits).subspan(begin * 211, (end - begin) * 211);
}

class EngineTest : public ::testing::TestWithParam<Place> {
 protected:
  void SetUp() override {
    setenv("MILLRACE_KERNELS", GetParam().kernels.c_str(), 1);
    try {
      find_device("cpu");
    } catch (const InputError& error) {
      GTEST_SKIP() << error.what();
    }
  }
  void TearDown() override { unsetenv("MILLRACE_KERNELS"); }

  // How far a change of batching may move F32 logits.
  static double slack() {
    if (GetParam().own_matrices()) return 0;
    return GetParam().own_kernels() ? 1e-5 : GetParam().device == "cpu" ? 1e-3 : 2e-2;
  }
};

constexpr Kind kKinds[] = {Kind::kLlama, Kind::kQwen, Kind::kMixture, Kind::kGpt2};
const Place kReference{"cpu", "ggml"};

TEST_P(EngineTest, AgreesWithGgmlsOwnOperatorsForEachKindAndWeightType) {
  const auto tokens = random_tokens(21, 1);
  for (const Kind kind : kKinds) {
    for (const ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0,
                                 GGML_TYPE_MXFP4, GGML_TYPE_Q5_K}) {
      const auto model = random_model(kind, type, type == GGML_TYPE_Q5_K ? 256 : 128);
      const bool exact = type == GGML_TYPE_F32 && GetParam().device == "cpu";
      EXPECT_LT(error_of(whole_run(model, GetParam(), tokens), whole_run(model, kReference, tokens)),
                exact                    ? 1e-3
                : kind == Kind::kMixture ? 0.1
                                         : 0.03)
          << static_cast<int>(kind) << " " << ggml_type_name(type);
    }
  }
}

TEST_P(EngineTest, KQuantsComeCloseToTheWeightsTheyWereMadeFrom) {
  const auto tokens = random_tokens(9, 2);
  const auto exact = whole_run(random_model(Kind::kLlama, GGML_TYPE_F32, 256), kReference, tokens);
  EXPECT_LT(error_of(whole_run(random_model(Kind::kLlama, GGML_TYPE_Q6_K, 256), GetParam(), tokens), exact),
            0.08);
  EXPECT_LT(error_of(whole_run(random_model(Kind::kLlama, GGML_TYPE_Q4_K, 256), GetParam(), tokens), exact),
            0.25);
}

TEST_P(EngineTest, SmallerKvTypesStayCloseOverALongContext) {
  const auto model = random_model(Kind::kLlama, GGML_TYPE_F32, 64, 64);
  const auto tokens = random_tokens(300, 3);
  const auto exact = whole_run(model, kReference, tokens);
  EXPECT_LT(error_of(whole_run(model, GetParam(), tokens, KvType::kF16), exact), 0.01);
  EXPECT_LT(error_of(whole_run(model, GetParam(), tokens, KvType::kQ8), exact), 0.03);
}

TEST_P(EngineTest, HeadsThatFillNoQuantizedBlockKeepSixteenBits) {
  const auto model = random_model(Kind::kLlama, GGML_TYPE_F32, 64, 48);
  const auto tokens = random_tokens(20, 3);
  EXPECT_EQ(whole_run(model, GetParam(), tokens, KvType::kQ8),
            whole_run(model, GetParam(), tokens, KvType::kF16));
}

TEST_P(EngineTest, TakesSizesThatFillNoVector) {
  const auto tokens = random_tokens(19, 4);
  for (const Kind kind : kKinds) {
    const auto model = random_model(kind, GGML_TYPE_F32, 30, 10);
    EXPECT_LT(error_of(whole_run(model, GetParam(), tokens), whole_run(model, kReference, tokens)), 0.01);
  }
}

TEST_P(EngineTest, SlicingBatchingAndThreadsChangeNothing) {
  const auto a = random_tokens(70, 5);
  const auto b = random_tokens(20, 6);
  for (const Kind kind : kKinds) {
    const auto model = random_model(kind, GGML_TYPE_F32);
    const auto of_a = whole_run(model, GetParam(), a);
    const auto of_b = whole_run(model, GetParam(), b);
    const auto stage = make(model, GetParam(), {0, 3}, KvType::kAuto, 2);
    const auto first =
        logits_of(*stage, {entry_of(1, a, 0, 17), entry_of(2, b, 0, 18), entry_of(1, a, 17, 40)});
    EXPECT_LE(error_of(first[1], rows(of_b, 0, 18)), slack());
    EXPECT_LE(error_of(first[2], rows(of_a, 17, 40)), slack());
    const auto mixed = logits_of(*stage, {entry_of(1, a, 40, 69), entry_of(2, b, 18, 19)});
    EXPECT_LE(error_of(mixed[0], rows(of_a, 40, 69)), slack());
    EXPECT_LE(error_of(mixed[1], rows(of_b, 18, 19)), slack());
    const auto decodes = logits_of(*stage, {entry_of(2, b, 19, 20), entry_of(1, a, 69, 70)});
    EXPECT_LE(error_of(decodes[0], rows(of_b, 19, 20)), slack());
    EXPECT_LE(error_of(decodes[1], rows(of_a, 69, 70)), slack());
  }
}

TEST_P(EngineTest, QuantizedDecodingEqualsOnePrompt) {
  const auto model = random_model(Kind::kLlama, GGML_TYPE_Q8_0);
  const auto tokens = random_tokens(270, 7);
  const auto whole = whole_run(model, GetParam(), tokens);
  const auto stage = make(model, GetParam());
  logits_of(*stage, {entry_of(1, tokens, 0, 250)});
  for (int i = 250; i < 270; ++i) {
    EXPECT_LE(error_of(logits_of(*stage, {entry_of(1, tokens, i, i + 1)})[0], rows(whole, i, i + 1)),
              GetParam().own_matrices() ? 0 : 0.03);
  }
}

TEST_P(EngineTest, SplitStagesAndLateEntryEqualOneStage) {
  const auto a = random_tokens(20, 8);
  const auto b = random_tokens(20, 9);
  for (const Kind kind : kKinds) {
    const auto model = random_model(kind, GGML_TYPE_F32);
    const auto one_layer = make(model, GetParam(), {0, 1});
    const auto two_layers = make(model, GetParam(), {0, 2});
    const auto last = make(model, GetParam(), {1, 3});
    const auto of_a = whole_run(model, GetParam(), a);
    const auto of_b = whole_run(model, GetParam(), b);
    for (const auto& [begin, end] : {std::pair{0, 18}, {18, 19}, {19, 20}}) {
      const std::vector first_a{entry_of(1, a, begin, end)};
      const std::vector first_b{entry_of(2, b, begin, end)};
      const auto logits = logits_of(
          *last, {{1, begin, end - begin, 2, first_a[0].token_ids, two_layers->run(first_a, {})[0], 1},
                  {2, begin, end - begin, 1, first_b[0].token_ids, one_layer->run(first_b, {})[0], 1}});
      EXPECT_LE(error_of(logits[0], rows(of_a, end - 1, end)), slack()) << static_cast<int>(kind);
      EXPECT_LE(error_of(logits[1], rows(of_b, end - 1, end)), slack()) << static_cast<int>(kind);
    }
  }
}

TEST_P(EngineTest, ForksAndOverwritesLeaveOtherSequencesAlone) {
  const auto model = random_model(Kind::kQwen, GGML_TYPE_F32);
  const auto parent = random_tokens(45, 10);
  auto child = random_tokens(45, 11);
  std::copy_n(parent.begin(), 21, child.begin());
  const auto of_parent = whole_run(model, GetParam(), parent);
  const auto of_child = whole_run(model, GetParam(), child);

  const auto stage = make(model, GetParam());
  logits_of(*stage, {entry_of(1, parent, 0, 40)});
  BatchEntry fork = entry_of(2, child, 21, 30);
  fork.parent = 1;
  EXPECT_LE(error_of(logits_of(*stage, {fork})[0], rows(of_child, 21, 30)), slack());
  EXPECT_EQ(stage->free_blocks(), 124);  // The two share their first block.
  EXPECT_LE(error_of(logits_of(*stage, {entry_of(1, parent, 40, 45)})[0], rows(of_parent, 40, 45)), slack());
  stage->release(1);
  EXPECT_LE(error_of(logits_of(*stage, {entry_of(2, child, 25, 45)})[0], rows(of_child, 25, 45)), slack());
  stage->release(2);
  EXPECT_EQ(stage->free_blocks(), 128);
}

TEST_P(EngineTest, TheMostStreamsAndTheLargestBatchGiveWhatOneStreamDoes) {
  const auto model = random_model(Kind::kLlama, GGML_TYPE_F32, 64, 16);
  const auto tokens = random_tokens(2, 12);
  const auto alone = whole_run(model, GetParam(), tokens);
  setenv("MILLRACE_KERNELS", GetParam().kernels.c_str(), 1);
  const auto stage = load(model, {{0, 3}, GetParam().device, 2, kMaxStageSequences});
  std::vector<BatchEntry> batch;
  batch.reserve(kMaxStageSequences);
  for (int i = 1; i <= kMaxStageSequences; ++i) batch.push_back(entry_of(i, tokens, 0, 2));
  for (const auto& logits : logits_of(*stage, batch)) EXPECT_LE(error_of(logits, alone), slack());
}

INSTANTIATE_TEST_SUITE_P(Places, EngineTest, ::testing::ValuesIn(places()), [](const auto& info) {
  std::string name = info.param.device + "_" + info.param.kernels;
  std::erase(name, ':');
  return name;
});

}  // namespace
}  // namespace millrace::engine::testing
