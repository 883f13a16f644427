// The engine on the pretend GPU, beside the engine on the CPU. CMakeLists.txt runs it under each set of
// rules.
#include <ggml-cpp.h>
#include <gtest/gtest.h>

#include <deque>
#include <map>

#include "../engine/random_model.h"
#include "engine/devices.h"
#include "sample/sampler.h"

namespace millrace::engine::testing {
namespace {

constexpr const char* kGpu = "pretend:0";
constexpr double kTolerance = 0.01;  // ggml's attention sums in 16 bits.

Options options_for(const char* device, KvType kv_type = KvType::kF16) {
  return {.layers = {0, 3},
          .device = device,
          .kv_blocks = 512,
          .kv_type = kv_type,
          .sequences = 48,
          .working_bytes = 100'000'000};
}

// Batches of decodes, drafts and slices, of sequences that fork, go back and end.
class Traffic {
 public:
  std::vector<BatchEntry> next(std::vector<SequenceId>& ended) {
    std::vector<BatchEntry> batch;
    const SequenceId parent = lengths_.empty() || random_.below(3) > 0 ? 0 : lengths_.begin()->first;
    if (lengths_.size() < 14) {
      const int shared = parent == 0 ? 0 : 1 + below(lengths_[parent]);
      batch.push_back(entry_for(++last_, shared, 1 + below(std::min(330, kLongest - shared + 1))));
      batch.back().parent = parent;
    }
    for (const auto& [id, length] : lengths_) {
      if (id == parent) continue;
      if (length >= kLongest || below(25) == 0) {
        ended.push_back(id);
      } else if (below(8) > 0) {
        const int kind = below(12);
        batch.push_back(
            entry_for(id, kind == 0 ? length - 1 : length, kind > 2 ? 1 : 1 + below(kind == 1 ? 6 : 90)));
      }
    }
    for (const SequenceId id : ended) lengths_.erase(id);
    for (const BatchEntry& entry : batch) lengths_[entry.sequence] = entry.position + entry.tokens;
    return batch;
  }

 private:
  static constexpr int kLongest = 420;

  int below(int bound) { return static_cast<int>(random_.below(std::max(bound, 1))); }

  BatchEntry entry_for(SequenceId id, int position, int tokens) {
    return {id,
            position,
            tokens,
            0,
            tokens_.emplace_back(random_tokens(tokens, random_.next())),
            {},
            std::min(tokens, below(4))};
  }

  Random random_{5};
  SequenceId last_ = 0;
  std::map<SequenceId, int> lengths_;
  std::deque<std::vector<Token>> tokens_;
};

void expect_close(const std::vector<std::vector<float>>& actual,
                  const std::vector<std::vector<float>>& expected, double tolerance = kTolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (expected[i].empty() && actual[i].empty()) continue;
    ASSERT_LT(error_of(actual[i], expected[i]), tolerance) << "entry " << i;
  }
}

void compare_under_traffic(const model::ModelFile& model, const Options& options,
                           double tolerance = kTolerance) {
  const auto gpu = load(model, options);
  const auto cpu = load(model, options_for("cpu", options.kv_type));
  Traffic traffic;
  for (int step = 0; step < 60; ++step) {
    SCOPED_TRACE(step);
    std::vector<SequenceId> ended;
    const std::vector<BatchEntry> batch = traffic.next(ended);
    for (const SequenceId id : ended) {
      gpu->release(id);
      cpu->release(id);
    }
    ASSERT_NO_FATAL_FAILURE(expect_close(logits_of(*gpu, batch), logits_of(*cpu, batch), tolerance));
  }
}

TEST(OnAGpu, RaggedBatchesGiveTheCpusLogits) {
  compare_under_traffic(random_model(Kind::kLlama, GGML_TYPE_F32), options_for(kGpu));
}

TEST(OnAGpu, SoDoesAQuantizedCache) {
  compare_under_traffic(random_model(Kind::kLlama, GGML_TYPE_F32), options_for(kGpu, KvType::kQ8), 0.05);
}

TEST(OnAGpu, SoDoRunsThatLittleWorkingMemoryCutsUp) {
  Options options = options_for(kGpu);
  options.working_bytes = 1;
  compare_under_traffic(random_model(Kind::kGpt2, GGML_TYPE_F32), options);
}

// Small batches use our kernels, and for large ones the experts are unpacked and sent. A cache takes them
// plain.
TEST(OnAGpu, SoDoExpertsInMainMemory) {
  const model::ModelFile model = random_model(Kind::kMixture, GGML_TYPE_F32);
  const auto cpu = load(model, options_for("cpu"));
  for (const std::uint64_t cache_bytes : {0, 1'200'000}) {
    Options options = options_for(kGpu);
    options.host_expert_layers = 3;
    options.expert_cache_bytes = cache_bytes;
    const auto gpu = load(model, options);
    const std::vector<Token> tokens = random_tokens(80, 1);
    for (const auto& [begin, end] : {std::pair(0, 70), {70, 71}, {71, 72}, {72, 75}, {75, 76}})
      expect_close(logits_of(*gpu, {entry_of(1, tokens, begin, end)}),
                   logits_of(*cpu, {entry_of(1, tokens, begin, end)}));
  }
}

// Past some length, a device without lists of cells reads a sequence in place if it can.
TEST(OnAGpu, SoDoLongSequencesThatLieTogetherOrApart) {
  const model::ModelFile model = random_model(Kind::kQwen, GGML_TYPE_F32, 64, 32, 16384);
  Options options = options_for(kGpu);
  options.kv_blocks = 1400;
  const auto gpu = load(model, options);
  options.device = "cpu";
  const auto cpu = load(model, options);
  const std::vector<Token> tokens = random_tokens(8800, 1);
  const auto run = [&](std::vector<BatchEntry> batch) {
    for (BatchEntry& entry : batch) entry.logit_rows = std::min(entry.tokens, 2);
    expect_close(logits_of(*gpu, batch), logits_of(*cpu, batch), 0.05);
  };
  run({entry_of(3, tokens, 0, 300)});
  for (int done = 0; done < 8400; done += 700) run({entry_of(1, tokens, done, done + 700)});
  run({entry_of(1, tokens, 8400, 8401), entry_of(3, tokens, 300, 301)});
  for (int done = 0; done < 2000; done += 1000) run({entry_of(2, tokens, done, done + 1000)});
  run({entry_of(1, tokens, 8401, 8440), entry_of(2, tokens, 2000, 2100)});
  run({entry_of(1, tokens, 8440, 8441)});
}

TEST(OnAGpu, ABatchThatStartsBeforeTheLastHasEndedChangesNeither) {
  const model::ModelFile model = random_model(Kind::kLlama, GGML_TYPE_F32);
  Options options = options_for(kGpu);
  options.layers = {0, 2};
  const auto hurried = load(model, options);
  const auto patient = load(model, options);
  ASSERT_TRUE(hurried->works_ahead());
  const std::vector<Token> tokens = random_tokens(400, 1);
  std::deque<std::vector<BatchEntry>> batches;
  std::vector<std::vector<float>> expected;
  std::vector<std::vector<float>> actual;
  for (int i = 0; i < 10; ++i) {
    const auto& batch = batches.emplace_back(1, entry_of(1 + i % 2, tokens, i / 2 * 32, i / 2 * 32 + 32));
    const std::span<const float> rows = patient->run(batch, {})[0];
    expected.emplace_back(rows.begin(), rows.end());
    hurried->start(batch, {}, [&](const Engine::Outputs& outputs) {
      actual.emplace_back(outputs[0].begin(), outputs[0].end());
    });
    EXPECT_EQ(std::ssize(actual), i);
  }
  hurried->finish();
  EXPECT_EQ(actual, expected);
}

TEST(OnAGpu, AShortlistGivesTheTokenThatTheWholeRowDoes) {
  const auto gpu = load(random_model(Kind::kQwen, GGML_TYPE_F32), options_for(kGpu));
  const std::vector<Token> tokens = random_tokens(200, 1);
  for (const sample::Params& params : std::vector<sample::Params>{
           {.temperature = 0}, {.temperature = 0.7}, {.temperature = 2, .top_p = 0.9}, {.top_k = 40}}) {
    BatchEntry entry = entry_of(1, tokens, 0, 200);
    entry.temperature = params.temperature;
    int fetched = 0;
    gpu->run({&entry, 1}, [&](std::size_t, int row, const Logits& logits) {
      const Logits watched(logits.shortlist().value(), [&] { return ++fetched, logits.whole(); });
      const Token token = sample::choose(watched, params, {.position = row}).token;
      EXPECT_EQ(token, sample::choose(Logits(logits.whole()), params, {.position = row}).token);
    });
    EXPECT_LE(fetched, params.temperature == 0 || params.top_k > 0 ? 0 : 80);
  }
}

// The device itself, since the tests above are only as strict as it is.
TEST(ThePretendGpu, FaultsWhenTouchedAndComputesOnlyWhenAwaited) {
  const ggml_backend_ptr stream(ggml_backend_dev_init(find_device(kGpu).handles[0], nullptr));
  const ggml_context_ptr arena(ggml_init({1 << 20, nullptr, true}));
  ggml_tensor* input = ggml_new_tensor_1d(arena.get(), GGML_TYPE_F32, 1);
  ggml_tensor* square = ggml_sqr(arena.get(), input);
  ggml_cgraph* graph = ggml_new_graph(arena.get());
  ggml_build_forward_expand(graph, square);
  const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(arena.get(), stream.get()));
  float value = 3;
  ggml_backend_tensor_set(input, &value, 0, sizeof value);
  ggml_backend_graph_compute_async(stream.get(), graph);
  ggml_backend_tensor_get(square, &value, 0, sizeof value);
  EXPECT_EQ(value, 0);
  ggml_backend_synchronize(stream.get());
  ggml_backend_tensor_get(square, &value, 0, sizeof value);
  EXPECT_EQ(value, 9);
  EXPECT_DEATH(*static_cast<volatile float*>(square->data) = 0, "");
}

}  // namespace
}  // namespace millrace::engine::testing
