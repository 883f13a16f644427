// Usage: engine_speed GGUF THREADS STREAMS,TOKENS,DEPTH...
// Times batches on the CPU with no server, for work on the kernels. The caches hold zeros.
#include <algorithm>
#include <format>
#include <iostream>
#include <sstream>

#include "base/random.h"
#include "base/system.h"
#include "engine/runner_settings.h"
#include "model/model_file.h"
#include "sample/sampler.h"

namespace millrace {
namespace {

constexpr double kSeconds = 2;

struct Load {
  int streams = 0;
  int tokens = 0;
  int depth = 0;
};

// In each step of a decode the streams go on. A prompt starts again.
std::vector<double> step_seconds(llama::Runner& runner, Load load, int vocabulary) {
  Random random(1);
  const auto rows = [&](int position, int tokens) {
    std::vector<llama::Row> all;
    for (int slot = 0; slot < load.streams; ++slot) {
      for (int i = 0; i < tokens; ++i)
        all.push_back({static_cast<Token>(random.below(vocabulary)), position + i, slot, i + 1 == tokens});
    }
    return all;
  };
  std::vector<double> seconds;
  for (const double end = monotonic_seconds() + kSeconds; seconds.size() < 3 || monotonic_seconds() < end;) {
    for (int done = 0; done < load.depth; done += 32)
      runner.pretend(rows(done, std::min(32, load.depth - done)));
    for (int done = 0; done < 16; done += load.tokens) {
      const auto batch = rows(load.depth + done, load.tokens);
      const double start = monotonic_seconds();
      runner.run(batch, 0, {}, {},
                 [](int, const Logits& logits) { sample::choose(logits, {.temperature = 0}, {}); });
      seconds.push_back(monotonic_seconds() - start);
    }
    for (int slot = 0; slot < load.streams; ++slot) runner.clear(slot);
  }
  std::ranges::sort(seconds);
  return seconds;
}

void report(const model::ModelFile& model, int threads, std::span<char*> words) {
  std::vector<Load> loads;
  engine::Options options{.layers = {0, model.shape().layers}, .threads = threads, .sequences = 1};
  for (const char* word : words) {
    Load& load = loads.emplace_back();
    char comma = 0;
    if (!(std::istringstream(word) >> load.streams >> comma >> load.tokens >> comma >> load.depth))
      throw std::invalid_argument(std::format("{} is not STREAMS,TOKENS,DEPTH", word));
    options.sequences = std::max(options.sequences, load.streams);
    options.kv_blocks =
        std::max(options.kv_blocks, load.streams * ((load.depth + load.tokens) / kKvBlockTokens + 4));
  }
  const double start = monotonic_seconds();
  llama::Runner runner(model.shape().outline, model.shape().traits,
                       engine::runner_settings(model.shape(), options),
                       [&](const std::string& name, std::uint64_t offset, std::span<char> out) {
                         model.read(*model.find(name), offset, out);
                       });
  runner.touch_caches();
  std::cout << std::format("loaded in {:.2f} s\n", monotonic_seconds() - start);
  for (const Load load : loads) {
    const std::vector<double> seconds = step_seconds(runner, load, model.shape().vocabulary);
    const double median = seconds[seconds.size() / 2];
    const double tokens = load.streams * load.tokens;
    std::cout << std::format("{:3} x {:4} tokens at {:5}:{:9.2f} ms{:8.1f} tokens/s, at best {:.1f}\n",
                             load.streams, load.tokens, load.depth, 1e3 * median, tokens / median,
                             tokens / seconds[0]);
  }
}

}  // namespace
}  // namespace millrace

int main(int argc, char** argv) {
  try {
    if (argc < 4) throw std::invalid_argument("usage: engine_speed GGUF THREADS STREAMS,TOKENS,DEPTH...");
    millrace::report(millrace::model::ModelFile(argv[1]), std::stoi(argv[2]), {argv + 3, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
