// Usage: perplexity GGUF STAGES ACTIVATION_BITS KV_TYPE <TOKEN_IDS
// Prints the perplexity of the tokens, with the wire's codec between the stages. As llama-perplexity does, it
// takes windows of 512 and scores the second half of each.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <iterator>

#include "engine/engine.h"
#include "model/model_file.h"
#include "wire/activations.h"

namespace millrace {
namespace {

constexpr int kWindow = 512;
constexpr int kScored = kWindow / 2 - 1;

double surprise(std::span<const float> logits, Token next) {
  const float top = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - top);
  return top + std::log(total) - logits[next];
}

double perplexity(const model::ModelFile& model, int count, int bits, engine::KvType kv,
                  std::span<const Token> tokens) {
  const model::Shape& shape = model.shape();
  std::vector<std::unique_ptr<engine::Engine>> stages;
  for (int i = 0; i < count; ++i) {
    const LayerRange layers{shape.layers * i / count, shape.layers * (i + 1) / count};
    stages.push_back(engine::load(model, {layers, "cpu", 1, kWindow / kKvBlockTokens, kv}));
  }
  double total = 0;
  int predicted = 0;
  for (; tokens.size() >= kWindow; tokens = tokens.subspan(kWindow), predicted += kScored) {
    std::vector<float> received;
    for (const auto& stage : stages) {
      const engine::BatchEntry entry{
          1, 0, kWindow, stage->layers().begin, tokens.first(kWindow), received, kScored + 1};
      const auto sent = stage->run({&entry, 1}, [&](std::size_t, int row, const Logits& own) {
        const std::span<float> logits = own.whole();
        if (row < kScored) total += surprise(logits, tokens[kWindow - kScored + row]);
      })[0];
      if (sent.empty()) break;
      std::vector<std::uint8_t> bytes;
      const int width = stage->row_values(stage->layers().end);
      wire::pack_activations(sent, width, bits, bytes);
      received = wire::unpack_activations(bytes, width, bits);
    }
  }
  return std::exp(total / predicted);
}

}  // namespace
}  // namespace millrace

int main(int argc, char** argv) {
  using namespace millrace;
  if (argc != 5) return 2;
  const std::vector<Token> tokens(std::istream_iterator<Token>(std::cin), {});
  std::cout << perplexity(model::ModelFile(argv[1]), std::stoi(argv[2]), std::stoi(argv[3]),
                          model::parse_kv_type(argv[4]), tokens)
            << '\n';
  return 0;
}
