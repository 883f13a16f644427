#include "engine/engine.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "engine/counting_engine.h"
#include "engine/devices.h"
#include "engine/mtp.h"
#include "engine/runner_settings.h"

namespace millrace::engine {
namespace {

constexpr int kMostLogitRows = 256;  // At once.

CountingEngine::Limits limits_of(const model::Shape& shape, const Options& options, int context) {
  std::vector<int> row_values;
  for (int layer = options.layers.begin; layer <= options.layers.end; ++layer)
    row_values.push_back(layer < shape.layers ? shape.anatomy.layers[layer].crossing_values() : 0);
  return {options.layers,          row_values,        shape.vocabulary,  context,
          max_batch_tokens(shape), options.kv_blocks, options.sequences, shape.anatomy.needs_snapshots};
}

llama::ReadWeight reader_of(const model::ModelFile& model) {
  return [&model](const std::string& name, std::uint64_t offset, std::span<char> out) {
    const model::Tensor* tensor = model.find(name);
    if (tensor == nullptr || offset + out.size() > tensor->bytes)
      throw InputError("the model's files lack the tensor {}", name);
    model.read(*tensor, offset, out);
  };
}

// Cuts a batch into the runs that llama.cpp's graph takes, and keeps the sequences' snapshots.
class ModelEngine final : public CountingEngine {
 public:
  ModelEngine(const model::ModelFile& model, const Options& options, const llama::Settings& settings)
      : CountingEngine(limits_of(model.shape(), options, settings.context)),
        anatomy_(model.shape().anatomy),
        kernels_(find_device(options.device).kernels),
        is_last_(options.layers.end == model.shape().layers),
        out_width_(settings.mtp ? anatomy_.width : row_values(options.layers.end)),
        runner_(model.shape().outline, anatomy_, settings, reader_of(model)),
        snapshots_(options.sequences) {}

  std::vector<std::span<const float>> run(std::span<const Entry> batch,
                                          const LogitsHandler& on_logits) override {
    check(batch);
    std::vector<Piece> pieces = begin(batch);
    std::ranges::stable_sort(pieces, {}, [&](const Piece& piece) {
      return std::tuple(piece.round, batch[piece.entry].layer, piece.slot);
    });

    const std::size_t width = out_width_;
    std::vector<std::size_t> starts{0};
    for (const Entry& entry : batch) starts.push_back(starts.back() + entry.tokens * width);
    outputs_.resize(std::max(outputs_.size(), starts.back()));
    for (std::span<const Piece> left = pieces; !left.empty();) {
      const std::vector<Piece> together = arranged(left.first(count_together(batch, left)));
      left = left.subspan(together.size());
      const float* row = compute(batch, together, on_logits);
      for (const Piece& piece : together) {
        std::copy_n(row, piece.tokens * width, outputs_.data() + starts[piece.entry] + piece.first * width);
        row += piece.tokens * width;
      }
    }
    std::vector<std::span<const float>> outputs;
    outputs.reserve(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i)
      outputs.emplace_back(outputs_.data() + starts[i], is_last_ ? 0 : starts[i + 1] - starts[i]);
    return outputs;
  }

  void guess(std::span<const Entry> batch, std::span<const Sequel> sequels,
             const GuessHandler& choose) override {
    if (!is_last_ || out_width_ == 0) return;
    std::vector<Finished> finished;
    std::span<const float> states = outputs_;
    for (const Entry& entry : batch) {
      finished.push_back({&entry, sequels[finished.size()], find(entry.sequence)->slot, states});
      states = states.subspan(entry.tokens * out_width_);
    }
    guess_with_mtp(runner_, anatomy_, finished, choose);
  }

  void release(SequenceId id) override {
    if (const Sequence* sequence = find(id)) {
      runner_.clear(sequence->slot);
      snapshots_[sequence->slot] = {};
    }
    CountingEngine::release(id);
  }

  [[nodiscard]] std::string kernels() const override { return kernels_; }

 private:
  // Tokens of one entry, with no snapshot to take among them but before the first.
  struct Piece {
    std::size_t entry;
    int first;
    int tokens;
    int slot;
    int round;  // It runs after the pieces of earlier rounds.
  };

  [[nodiscard]] int first_logit(const Entry& entry) const {
    return entry.tokens - (is_last_ ? entry.logit_rows : 0);
  }

  // Makes `slot` the first `tokens` of `source`.
  void branch(const Sequence& source, int slot, int tokens) {
    if (tokens == 0) return runner_.clear(slot);
    const bool restores = anatomy_.needs_snapshots && tokens < source.length;
    const auto kind = std::ranges::find(source.snapshots, tokens) - source.snapshots.begin();
    runner_.branch(source.slot, slot, tokens, restores ? &snapshots_[source.slot][kind] : nullptr);
  }

  // Counts the entries, and brings each sequence to where its first entry starts.
  std::vector<Piece> begin(std::span<const Entry> batch) {
    // Forks come first, while their parents are as they were.
    std::vector<int> slots(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].parent == 0) continue;
      slots[i] = count(batch[i]).slot;
      if (batch[i].position > 0) branch(*find(batch[i].parent), slots[i], batch[i].position);
    }
    std::vector<Piece> pieces;
    std::unordered_map<int, int> rounds;  // By slot.
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const Entry& entry = batch[i];
      if (entry.parent == 0) {
        const Sequence* known = find(entry.sequence);
        if (known != nullptr && entry.position < known->length) branch(*known, known->slot, entry.position);
        slots[i] = count(entry).slot;
      }
      for (int first = 0; first < entry.tokens; first += pieces.back().tokens) {
        int end = std::min({entry.tokens, first + anatomy_.batch_tokens,
                            std::max(first, first_logit(entry)) + kMostLogitRows});
        const auto [round, is_first] = rounds.try_emplace(slots[i], 0);
        bool waits = false;
        for (const int position : anatomy_.needs_snapshots ? entry.snapshots : Snapshots{}) {
          if (position > entry.position + first) end = std::min(end, position - entry.position);
          waits |= position == entry.position + first && !is_first;
        }
        pieces.push_back({i, first, end - first, slots[i], round->second += waits ? 1 : 0});
      }
    }
    return pieces;
  }

  [[nodiscard]] std::size_t count_together(std::span<const Entry> batch,
                                           std::span<const Piece> pieces) const {
    int tokens = 0;
    int logit_rows = 0;
    const auto apart = std::ranges::find_if(pieces, [&](const Piece& piece) {
      const Entry& entry = batch[piece.entry];
      tokens += piece.tokens;
      logit_rows += std::clamp(piece.first + piece.tokens - first_logit(entry), 0, piece.tokens);
      return tokens > anatomy_.batch_tokens || logit_rows > kMostLogitRows ||
             piece.round != pieces[0].round || entry.layer != batch[pieces[0].entry].layer ||
             (!anatomy_.shares_batches && piece.slot != pieces[0].slot);
    });
    return apart - pieces.begin();
  }

  [[nodiscard]] std::vector<Piece> arranged(std::span<const Piece> pieces) const {
    std::vector<Piece> arranged(pieces.begin(), pieces.end());
    std::vector<int> slots(pieces.size());
    std::ranges::transform(pieces, slots.begin(), &Piece::slot);
    // Pieces of one sequence must keep their order.
    if (std::ranges::adjacent_find(slots) != slots.end()) return arranged;
    std::ranges::transform(runner_.cheapest_order(slots), arranged.begin(),
                           [&](std::size_t i) { return pieces[i]; });
    return arranged;
  }

  // Returns the rows that come out.
  const float* compute(std::span<const Entry> batch, std::span<const Piece> pieces,
                       const LogitsHandler& on_logits) {
    const int layer = batch[pieces[0].entry].layer;
    const std::size_t width = row_values(layer);
    std::vector<llama::Row> rows;
    std::vector<std::pair<std::size_t, int>> owners;  // Each row's entry and logit row.
    in_.clear();
    for (const Piece& piece : pieces) {
      const Entry& entry = batch[piece.entry];
      for (int kind = 0; kind < kSnapshotKinds && anatomy_.needs_snapshots; ++kind) {
        if (entry.snapshots[kind] != 0 && entry.snapshots[kind] == entry.position + piece.first)
          snapshots_[piece.slot][kind] = runner_.snapshot(piece.slot);
      }
      for (int i = piece.first; i < piece.first + piece.tokens; ++i) {
        rows.push_back({entry.token_ids[i], entry.position + i, piece.slot, i >= first_logit(entry)});
        owners.emplace_back(piece.entry, i - first_logit(entry));
      }
      const auto values = entry.activations.subspan(piece.first * width, piece.tokens * width);
      in_.insert(in_.end(), values.begin(), values.end());
    }
    out_.resize(std::max(out_.size(), rows.size() * out_width_));
    runner_.run(rows, layer, in_, out_, [&](int row, std::span<float> logits) {
      on_logits(owners[row].first, owners[row].second, logits);
    });
    return out_.data();
  }

  llama::Anatomy anatomy_;
  std::string kernels_;
  bool is_last_;
  std::size_t out_width_;  // For the next stage, or for the MTP layer.
  llama::Runner runner_;
  std::vector<std::array<llama::Snapshot, kSnapshotKinds>> snapshots_;  // By slot.
  std::vector<float> in_;
  std::vector<float> out_;
  std::vector<float> outputs_;
};

}  // namespace

int max_batch_tokens(const model::Shape& shape) {
  return std::clamp((1 << 21) / shape.anatomy.width, shape.anatomy.batch_tokens, 2048);
}

std::unique_ptr<Engine> load(const model::ModelFile& model, const Options& options) {
  return std::make_unique<ModelEngine>(model, options, runner_settings(model.shape(), options));
}

}  // namespace millrace::engine
