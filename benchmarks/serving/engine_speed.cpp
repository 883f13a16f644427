// Usage: engine_speed GGUF [DEVICE [THREADS [CONTEXT]]]
// Times the engine alone, with no server, and prints beside each figure what measure() predicts for it.
#include <algorithm>
#include <format>
#include <iostream>

#include "base/system.h"
#include "engine/measure.h"
#include "model/model_file.h"
#include "sample/sampler.h"

namespace millrace {
namespace {

constexpr int kSteps = 15;
constexpr int kMostStreams = 32;

// Each step goes back to the same place.
double median_seconds(engine::Engine& engine, std::vector<engine::Entry> batch) {
  for (engine::Entry& entry : batch) entry.snapshots[kDraftSnapshot] = entry.position;
  std::vector<double> seconds;
  for (int step = 0; step < kSteps; ++step) {
    const double start = monotonic_seconds();
    engine.run(batch, [](std::size_t, int, std::span<float> logits) {
      sample::choose(logits, {.temperature = 0}, {});
    });
    seconds.push_back(monotonic_seconds() - start);
  }
  std::ranges::sort(seconds);
  return seconds[kSteps / 2];
}

void report(const model::ModelFile& model, const std::string& device, int threads, int context) {
  const int layers = model.shape().layers;
  const double start = monotonic_seconds();
  const engine::Costs costs = engine::measure(model.shape(), {device, threads});
  const double measured = monotonic_seconds();
  const auto engine = engine::load(
      model,
      {{0, layers}, device, threads, (kMostStreams + 1) * (context / 16 + 16), {}, 0, kMostStreams + 1});
  std::cout << std::format("{}; measured in {:.2f} s, loaded in {:.2f} s\n", engine->kernels(),
                           measured - start, monotonic_seconds() - measured);
  const auto print = [&](const std::string& what, const std::vector<engine::Entry>& batch,
                         const engine::BatchLoad& load) {
    const double seconds = median_seconds(*engine, batch);
    const double predicted =
        layers * engine::layer_seconds(costs, load) + engine::head_seconds(costs, batch.size());
    std::cout << std::format("{:<20}{:8.2f} ms{:8.0f} tokens/s   predicted{:8.2f} ms\n", what, 1e3 * seconds,
                             (load.decode_tokens + load.prompt_tokens) / seconds, 1e3 * predicted);
  };

  std::vector<Token> tokens(256);
  for (int i = 0; i < 256; ++i) tokens[i] = i * 37 % model.shape().vocabulary;
  const auto entry = [&](engine::SequenceId sequence, int position, int count) {
    return engine::Entry{sequence, position, count, 0, std::span(tokens).last(count), {}, 1};
  };
  std::vector<engine::Entry> decodes;
  for (int stream = 0; stream < kMostStreams; ++stream) {
    for (int done = 0; done < context; done += 256) {
      engine->run(std::vector{entry(stream, done, std::min(256, context - done))}, [](auto...) {});
    }
    decodes.push_back(entry(stream, context, 1));
  }
  for (const int streams : {1, 4, 8, 16, kMostStreams}) {
    print(std::format("{} streams", streams), {decodes.begin(), decodes.begin() + streams},
          {.decode_tokens = streams, .decode_context = 1.0 * streams * context});
  }
  print("slice of 32", {entry(0, context, 32)}, {.prompt_tokens = 32, .prompt_context = 32.0 * context});
  for (const int count : {64, 256}) {
    print(std::format("prompt of {}", count), {entry(kMostStreams, 0, count)}, {.prompt_tokens = count});
  }
}

}  // namespace
}  // namespace millrace

int main(int argc, char** argv) {
  try {
    if (argc < 2) throw std::invalid_argument("usage: engine_speed GGUF [DEVICE [THREADS [CONTEXT]]]");
    millrace::report(millrace::model::ModelFile(argv[1]), argc > 2 ? argv[2] : "cpu",
                     argc > 3 ? std::stoi(argv[3]) : 1, argc > 4 ? std::stoi(argv[4]) : 96);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
