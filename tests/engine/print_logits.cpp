// Usage: print_logits GGUF STAGES NEW_TOKENS TOKEN...
// Runs the tokens through the model cut into STAGES engines, goes on greedily for NEW_TOKENS more, and writes
// every position's logits to standard output as 32-bit floats.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "engine/engine.h"
#include "model/model_file.h"

int main(int argc, char** argv) {
  using namespace millrace;
  if (argc < 5) return 2;
  const model::ModelFile model(argv[1]);
  const int count = std::stoi(argv[2]);
  std::vector<std::unique_ptr<engine::Engine>> stages;
  for (int i = 0, layers = model.shape().layers; i < count; ++i) {
    stages.push_back(
        engine::load(model, {.layers = {layers * i / count, layers * (i + 1) / count}, .kv_blocks = 64}));
  }
  std::vector<Token> tokens;
  for (int i = 4; i < argc; ++i) tokens.push_back(std::stoi(argv[i]));

  for (int step = 0, position = 0; step <= std::stoi(argv[3]); ++step) {
    const int rows = tokens.size();
    engine::BatchEntry entry{1, position, rows, 0, tokens, {}, rows};
    Token best = 0;
    for (const auto& stage : stages) {
      entry.layer = stage->layers().begin;
      entry.activations = stage->run({&entry, 1}, [&](std::size_t, int, const Logits& sent) {
        const std::span<float> logits = sent.whole();
        std::fwrite(logits.data(), sizeof(float), logits.size(), stdout);
        best = std::ranges::max_element(logits) - logits.begin();
      })[0];
    }
    position += rows;
    tokens = {best};
  }
  return 0;
}
