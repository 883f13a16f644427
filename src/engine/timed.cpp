#include "engine/timed.h"

#include <chrono>
#include <limits>
#include <thread>

#include "base/error.h"
#include "base/random.h"
#include "engine/counting_engine.h"

namespace millrace::engine {
namespace {

class TimedEngine final : public CountingEngine {
 public:
  explicit TimedEngine(TimedOptions options)
      : CountingEngine({options.layers, options.row_values, kAny, kAny, kBatchTokens, options.kv_blocks,
                        options.sequences}),
        options_(std::move(options)),
        logits_(options_.vocabulary) {}

  std::vector<std::span<const float>> run(std::span<const BatchEntry> batch,
                                          const LogitsHandler& on_logits) override {
    const auto start = std::chrono::steady_clock::now();
    check(batch);
    for (const BatchEntry& entry : batch) count(entry);
    std::this_thread::sleep_until(start + std::chrono::duration<double>(options_.batch_seconds(batch)));

    std::vector<std::span<const float>> outputs(batch.size());
    if (options_.layers.end == options_.model_layers) {
      for (std::size_t i = 0; i < batch.size(); ++i) invent_logits(batch[i], i, on_logits);
      return outputs;
    }
    for (const BatchEntry& entry : batch) zeros_.resize(std::max(zeros_.size(), values_in(entry)));
    for (std::size_t i = 0; i < batch.size(); ++i) outputs[i] = std::span(zeros_).first(values_in(batch[i]));
    return outputs;
  }

  [[nodiscard]] std::string kernels() const override {
    return "timed (waits as a profile says, computes nothing)";
  }

 private:
  static constexpr int kAny = std::numeric_limits<int>::max() / 2;
  static constexpr int kBatchTokens = 1 << 16;

  [[nodiscard]] std::size_t values_in(const BatchEntry& entry) const {
    return static_cast<std::size_t>(entry.tokens) * options_.row_values.back();
  }

  // Makes logits in which one token stands out. The token depends on the position alone, and repeats too
  // rarely to reward speculation.
  void invent_logits(const BatchEntry& entry, std::size_t index, const LogitsHandler& on_logits) {
    for (int row = 0; row < entry.logit_rows; ++row) {
      std::ranges::fill(logits_, 0.0F);
      logits_[mix(entry.position + entry.tokens - entry.logit_rows + row + 1) % logits_.size()] = 100;
      on_logits(index, row, Logits(logits_));
    }
  }

  TimedOptions options_;
  std::vector<float> logits_;
  std::vector<float> zeros_;
};

}  // namespace

std::unique_ptr<Engine> make_timed(TimedOptions options) {
  if (std::ssize(options.row_values) != options.layers.size() + 1 || options.vocabulary < 1 ||
      options.layers.empty() || !options.batch_seconds) {
    throw InputError("a timed engine needs layers, widths, a vocabulary and a profile");
  }
  return std::make_unique<TimedEngine>(std::move(options));
}

}  // namespace millrace::engine
