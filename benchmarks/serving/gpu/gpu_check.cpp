// Usage: gpu_check [--small] [DEVICE]
// Checks a GPU's logits against the CPU's, then times decoding against the limit that its memory bandwidth
// sets. It needs no model file. --small suits a software driver.
#include <iostream>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "engine/devices.h"
#include "engine/stage.h"
#include "engine/stand_in.h"
#include "random_model.h"

#ifdef MILLRACE_PLAIN_LOG
bool millrace::log::enabled(Level level) { return level != Level::kDebug; }
void millrace::log::write(Level /*level*/, std::string_view message) { std::cerr << message << '\n'; }
#endif

namespace millrace::engine::testing {
namespace {

constexpr int kContext = 240;
constexpr int kMostStreams = 128;

// Prompts, a fork, a late entry, decodes beside a prompt and decodes alone, over two stages.
std::vector<float> exercise(const RandomModel& model, const std::string& device, KvType kv) {
  Stage early(model.source(), {{0, 2}, device, 1, 64, kv});
  Stage whole(model.source(), {{0, 3}, device, 1, 64, kv});
  const auto tokens = random_tokens(300, 1);
  const auto late = [&](int begin, int end) {
    return Entry{3, begin, end - begin, 2, {}, early.run(std::vector{entry_of(3, tokens, begin, end)}, {})[0],
                 1};
  };
  std::vector<float> all;
  const auto run = [&](const std::vector<Entry>& batch) {
    for (const auto& logits : logits_of(whole, batch))
      all.insert(all.end(), logits.end() - 211, logits.end());
  };
  run({entry_of(1, tokens, 0, 40), late(0, 20)});
  whole.fork(2, 1, 35);
  run({late(20, 21), entry_of(2, tokens, 35, 280), entry_of(1, tokens, 40, 41)});
  for (int i = 0; i < 3; ++i) {
    run({entry_of(1, tokens, 41 + i, 42 + i), entry_of(2, tokens, 280 + i, 281 + i), late(21 + i, 22 + i)});
  }
  return all;
}

bool check_logits(const std::string& device) {
  struct Case {
    const char* name;
    Kind kind;
    ggml_type weights;
    KvType kv;
    double limit;  // Quantized weights make each side round its activations, in its own way.
  };
  bool passed = true;
  for (const Case& test : {Case{"llama", Kind::kLlama, GGML_TYPE_F32, KvType::kF32, 0.01},
                           Case{"gpt2", Kind::kGpt2, GGML_TYPE_F16, KvType::kF16, 0.01},
                           Case{"qwen2", Kind::kQwen, GGML_TYPE_Q8_0, KvType::kF16, 0.04},
                           Case{"qwen3moe", Kind::kMixture, GGML_TYPE_F16, KvType::kF16, 0.04},
                           Case{"llama", Kind::kLlama, GGML_TYPE_F16, KvType::kQ8, 0.03},
                           Case{"llama", Kind::kLlama, GGML_TYPE_Q4_K, KvType::kF16, 0.06}}) {
    const RandomModel model(test.kind, test.weights, 256, 64);
    const double error = error_of(exercise(model, device, test.kv), exercise(model, "cpu", test.kv));
    passed &= error < test.limit;
    std::cout << std::format("{:<9}{:<5} weights, {:<4} KV: logits differ by {:.5f} (limit {}) {}\n",
                             test.name, ggml_type_name(test.weights), kv_type_name(test.kv), error,
                             test.limit, error < test.limit ? "ok" : "FAILED")
              << std::flush;
  }
  return passed;
}

template <typename Work>
double median_seconds(int repeats, const Work& work) {
  std::vector<double> seconds;
  for (int i = 0; i < repeats; ++i) {
    const double start = monotonic_seconds();
    work();
    seconds.push_back(monotonic_seconds() - start);
  }
  std::ranges::sort(seconds);
  return seconds[repeats / 2];
}

// Adding two large tensors reads both and writes one.
double bytes_per_s(const std::string& device, std::int64_t bytes) {
  const Backend backend(device, 1);
  const ggml_context_ptr context = make_context(2);
  ggml_tensor* a = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, 4096, bytes / 4 / 4096);
  ggml_tensor* b = ggml_dup_tensor(context.get(), a);
  const auto buffer = backend.allocate(context.get(), "test data");
  ggml_backend_buffer_clear(buffer.get(), 0);
  Graph graph(backend, 8);
  graph.finish(ggml_add(graph.restart(), a, b), {1});
  return 3.0 * bytes / median_seconds(9, [&] { graph.compute(); });
}

void time_decoding(const Device& device, bool small) {
  const model::Family family{.traits = {.positions = model::Positions::kRopeAdjacent}};
  const int shrink = small ? 8 : 1;
  const model::Shape shape{
      .family = &family,
      .width = 4096 / shrink,
      .heads = 32 / shrink,
      .kv_heads = 8 / shrink,
      .head_size = 128,
      .feed_forward = 14336 / shrink,
      .vocabulary = 128256 / shrink / shrink,
      .context = 8192,
      .norm_epsilon = 1e-5F,
      .rope = {.dimensions = 128},
      .weight_type = "q8_0",
      .head_bytes = ggml_row_size(GGML_TYPE_Q8_0, 4096 / shrink) * (128256 / shrink / shrink)};
  const double layer_bytes =
      ggml_row_size(GGML_TYPE_Q8_0, shape.width) *
      (2.0 * (shape.heads + shape.kv_heads) * shape.head_size + 3.0 * shape.feed_forward);
  const int blocks = kMostStreams * blocks_for(kContext + 1);
  const double block_bytes = kv_block_bytes(shape, KvType::kF16);
  const int layers =
      std::clamp((0.9 * device.free_bytes - shape.head_bytes) / (layer_bytes + blocks * block_bytes), 1.0,
                 small ? 2.0 : 32.0);
  const double bandwidth = bytes_per_s(device.name, small ? 1 << 25 : 1 << 29);
  std::cout << std::format(
      "Llama 3 8B's shape{}, {} layers, random Q8_0 weights, {} tokens of context; {:.1f} GB/s\n",
      small ? " at an eighth of the width" : "", layers, kContext, bandwidth / 1e9);

  Stage stage(stand_in_weights(shape, layers, shape.vocabulary), {{0, layers}, device.name, 1, blocks});
  const auto tokens = random_tokens(kContext + 1, 1, shape.vocabulary);
  std::vector<Entry> batch;
  for (const int streams : {1, 16, kMostStreams}) {
    for (SequenceId id = batch.size(); std::cmp_less(id, streams); ++id) {
      stage.grow_without_computing(entry_of(id, tokens, 0, kContext));
      batch.push_back(entry_of(id, tokens, kContext, kContext + 1));
    }
    const double seconds = median_seconds(small ? 3 : 31, [&] { stage.run(batch, [](auto...) {}); });
    const double bytes =
        layers * (layer_bytes + streams * block_bytes * kContext / kKvBlockTokens) + shape.head_bytes;
    std::cout << std::format("{:>4} streams: {:9.1f} tokens/s, {:.0f}% of the bandwidth limit of {:.0f}\n",
                             streams, streams / seconds, 100 * bytes / bandwidth / seconds,
                             streams * bandwidth / bytes);
  }
}

bool check(std::vector<std::string> arguments) {
  const bool small = std::erase(arguments, "--small") > 0;
  const Device device = arguments.empty() ? list_devices().front() : find_device(arguments[0]);
  if (arguments.empty() && !device.gpu) throw Error("this build finds no GPU on this machine");
  std::cout << std::format("{}: {} ({})\n", device.name, device.description, device.kernels) << std::flush;
  const bool passed = check_logits(device.name);
  time_decoding(device, small);
  return passed;
}

}  // namespace
}  // namespace millrace::engine::testing

int main(int argc, char** argv) {
  try {
    return millrace::engine::testing::check({argv + 1, argv + argc}) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
