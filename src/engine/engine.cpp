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

constexpr int kMostBatchTokens = 2048;

CountingEngine::Limits limits_of(const model::Shape& shape, const Options& options,
                                 const llama::Settings& settings) {
  std::vector<int> row_values;
  for (int layer = options.layers.begin; layer <= options.layers.end; ++layer)
    row_values.push_back(layer < shape.layers ? shape.traits.layers[layer].crossing_values() : 0);
  return {options.layers,
          row_values,
          shape.vocabulary,
          settings.context,
          max_batch_tokens(shape, !settings.gpus.empty()),
          options.kv_blocks,
          options.sequences,
          shape.traits.needs_snapshots};
}

llama::ReadWeight reader_of(const model::ModelFile& model) {
  return [&model](const std::string& name, std::uint64_t offset, std::span<char> out) {
    const model::Tensor* tensor = model.find(name);
    if (tensor == nullptr || offset + out.size() > tensor->bytes)
      throw InputError("the model's files lack the tensor {}", name);
    model.read(*tensor, offset, out);
  };
}

// Cuts a batch where its layers or its snapshots demand, and keeps the sequences' snapshots.
class ModelEngine final : public CountingEngine {
 public:
  ModelEngine(const model::ModelFile& model, const Options& options, const llama::Settings& settings)
      : CountingEngine(limits_of(model.shape(), options, settings)),
        traits_(model.shape().traits),
        kernels_(find_device(options.device).kernels),
        is_last_(options.layers.end == model.shape().layers),
        on_gpu_(!settings.gpus.empty()),
        has_mtp_(settings.mtp_states > 0),
        out_width_(row_values(options.layers.end)),
        runner_(model.shape().outline, traits_, settings, reader_of(model)),
        snapshots_(options.sequences) {}

  Outputs run(std::span<const BatchEntry> batch, const LogitsHandler& on_logits) override {
    Outputs outputs;
    start(batch, on_logits, [&](const Outputs& own) { outputs = own; });
    finish();
    return outputs;
  }

  void start(std::span<const BatchEntry> batch, const LogitsHandler& on_logits,
             const std::function<void(const Outputs&)>& then) override {
    check(batch);
    std::vector<Piece> pieces = begin(batch);
    std::ranges::stable_sort(pieces, {}, [&](const Piece& piece) {
      return std::tuple(piece.round, batch[piece.entry].layer, piece.slot);
    });
    // The batch before this one may still need its own memory.
    Started& earlier = started_[latest_];
    Started& own = started_[latest_ ^= 1];
    own.batch = batch;
    own.then = then;
    own.pieces.clear();
    own.rows.resize(std::max(own.rows.size(), first_rows(batch).back() * out_width_));
    try {
      std::span<float> out = own.rows;
      for (std::span<const Piece> left = pieces; !left.empty();) {
        const std::vector<Piece> together = arranged(left.first(count_together(batch, left)));
        left = left.subspan(together.size());
        out = out.subspan(compute(batch, together, out, on_logits) * out_width_);
        std::ranges::copy(together, std::back_inserter(own.pieces));
      }
      if (pieces.empty()) runner_.finish();
    } catch (...) {
      earlier.then = own.then = nullptr;
      throw;
    }
    deliver(earlier);
  }

  void finish() override {
    Started& own = started_[latest_];
    try {
      runner_.finish();
    } catch (...) {
      own.then = nullptr;
      throw;
    }
    deliver(own);
  }

  void guess(std::span<const BatchEntry> batch, std::span<const Acceptance> acceptances,
             const GuessHandler& choose) override {
    if (!has_mtp_) return;
    const std::vector<std::size_t> firsts = first_rows(batch);
    std::vector<Finished> finished;
    finished.reserve(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i)
      finished.push_back(
          {&batch[i], acceptances[i], find(batch[i].sequence)->slot, static_cast<int>(firsts[i])});
    guess_with_mtp(runner_, finished, choose);
  }

  [[nodiscard]] bool works_ahead() const override { return on_gpu_ && !has_mtp_; }

  void release(SequenceId id) override {
    if (const Sequence* sequence = find(id)) {
      runner_.clear(sequence->slot);
      // A GPU would wait while a new snapshot's pages are allocated, so there the memory is kept for the next
      // sequence.
      if (!on_gpu_) snapshots_[sequence->slot] = {};
    }
    CountingEngine::release(id);
  }

  [[nodiscard]] std::string kernels() const override { return kernels_; }

 private:
  // Consecutive tokens of one entry. A snapshot or a checkpoint may be due before the first of them, but not
  // between them.
  struct Piece {
    std::size_t entry;
    int first;
    int tokens;
    int slot;
    int round;  // A piece runs after all pieces of earlier rounds.
  };

  // A batch that has been started, kept until its outputs are delivered.
  struct Started {
    std::span<const BatchEntry> batch;
    std::function<void(const Outputs&)> then;  // Empty once it has been called.
    std::vector<Piece> pieces;                 // The batch's pieces, in the order in which they ran.
    std::vector<float> rows;                   // The pieces' output activations, in that order.
  };

  // The index of each entry's first row among the batch's rows, followed by the total number of rows.
  static std::vector<std::size_t> first_rows(std::span<const BatchEntry> batch) {
    std::vector<std::size_t> firsts{0};
    for (const BatchEntry& entry : batch) firsts.push_back(firsts.back() + entry.tokens);
    return firsts;
  }

  void deliver(Started& started) {
    if (!started.then) return;
    const std::vector<std::size_t> firsts = first_rows(started.batch);
    outputs_.resize(std::max(outputs_.size(), firsts.back() * out_width_));
    const float* row = started.rows.data();
    for (const Piece& piece : started.pieces) {
      std::copy_n(row, piece.tokens * out_width_,
                  outputs_.data() + (firsts[piece.entry] + piece.first) * out_width_);
      row += piece.tokens * out_width_;
    }
    Outputs outputs;
    outputs.reserve(started.batch.size());
    for (std::size_t i = 0; i < started.batch.size(); ++i)
      outputs.emplace_back(outputs_.data() + firsts[i] * out_width_, started.batch[i].tokens * out_width_);
    std::exchange(started.then, {})(outputs);
  }

  [[nodiscard]] int first_logit(const BatchEntry& entry) const {
    return entry.tokens - (is_last_ ? entry.logit_rows : 0);
  }

  // Makes `slot` hold the first `tokens` tokens of `source`.
  void branch(const Sequence& source, int slot, int tokens) {
    if (tokens == 0) return runner_.clear(slot);
    const bool restores = traits_.needs_snapshots && tokens < source.length;
    const auto kind = std::ranges::find(source.snapshots, tokens) - source.snapshots.begin();
    runner_.branch(source.slot, slot, tokens, restores ? &snapshots_[source.slot][kind] : nullptr);
  }

  void go_back(const Sequence& sequence, int tokens) override { branch(sequence, sequence.slot, tokens); }

  void read(const Sequence& sequence, const Segment& segment) override {
    runner_.read_segment(
        sequence.slot, segment, {sequence.layer, layers().end},
        [this, name = segment.name](SegmentBytes bytes) { copies_.push_back({name, std::move(bytes)}); });
  }

  void take_cells(const Sequence& sequence, std::span<const Token> tokens) override {
    std::vector<llama::Row> rows;
    rows.reserve(tokens.size());
    for (const Token token : tokens) rows.push_back({token, static_cast<int>(rows.size()), sequence.slot});
    runner_.pretend(rows);
  }

  void write(const Sequence& sequence, const Segment& segment, const SegmentBytes& bytes) override {
    runner_.write_segment(sequence.slot, segment, bytes);
  }

  // Counts the entries' blocks, brings each sequence to where its first entry starts, and cuts the batch into
  // pieces.
  std::vector<Piece> begin(std::span<const BatchEntry> batch) {
    // Forks come first, while their parents are as they were.
    std::vector<int> slots(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].parent == 0) continue;
      slots[i] = count(batch[i]).slot;
      if (batch[i].position > 0) branch(*find(batch[i].parent), slots[i], batch[i].position);
    }
    std::vector<Piece> pieces;
    std::unordered_map<int, int> rounds;  // Each slot's current round.
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const BatchEntry& entry = batch[i];
      if (entry.parent == 0) {
        const Sequence* known = find(entry.sequence);
        if (known != nullptr && entry.position < known->length) branch(*known, known->slot, entry.position);
        slots[i] = count(entry).slot;
      }
      for (int first = 0; first < entry.tokens; first += pieces.back().tokens) {
        int end = entry.tokens;
        const auto [round, is_first] = rounds.try_emplace(slots[i], 0);
        bool waits = false;
        const auto stop_before = [&, is_first = is_first](int position) {
          if (position > entry.position + first) end = std::min(end, position - entry.position);
          waits |= position == entry.position + first && !is_first;
        };
        std::ranges::for_each(traits_.needs_snapshots ? entry.snapshots : Snapshots{}, stop_before);
        std::ranges::for_each(entry.checkpoints, stop_before, &Segment::end);
        pieces.push_back({i, first, end - first, slots[i], round->second += waits ? 1 : 0});
      }
    }
    return pieces;
  }

  static std::size_t count_together(std::span<const BatchEntry> batch, std::span<const Piece> pieces) {
    const auto apart = std::ranges::find_if(pieces, [&](const Piece& piece) {
      return piece.round != pieces[0].round || batch[piece.entry].layer != batch[pieces[0].entry].layer;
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

  // Starts the pieces on the runner, and returns how many rows they have.
  std::size_t compute(std::span<const BatchEntry> batch, std::span<const Piece> pieces, std::span<float> out,
                      const LogitsHandler& on_logits) {
    const int layer = batch[pieces[0].entry].layer;
    const std::size_t width = row_values(layer);
    std::vector<llama::Row> rows;
    std::vector<std::pair<std::size_t, int>> owners;  // Each row's entry and logit row.
    const std::vector<std::size_t> firsts = first_rows(batch);
    in_.clear();
    for (const Piece& piece : pieces) {
      const BatchEntry& entry = batch[piece.entry];
      for (int kind = 0; kind < kSnapshotKinds && traits_.needs_snapshots; ++kind) {
        if (entry.snapshots[kind] != 0 && entry.snapshots[kind] == entry.position + piece.first)
          runner_.snapshot(piece.slot, snapshots_[piece.slot][kind], kind == kDraftSnapshot);
      }
      for (const Segment& checkpoint : entry.checkpoints) {
        if (checkpoint.end == entry.position + piece.first) read(*find(entry.sequence), checkpoint);
      }
      for (int i = piece.first; i < piece.first + piece.tokens; ++i) {
        rows.push_back({entry.token_ids[i], entry.position + i, piece.slot, i >= first_logit(entry),
                        entry.shortlist_temperature(), static_cast<int>(firsts[piece.entry]) + i});
        owners.emplace_back(piece.entry, i - first_logit(entry));
      }
      const auto values = entry.activations.subspan(piece.first * width, piece.tokens * width);
      in_.insert(in_.end(), values.begin(), values.end());
    }
    runner_.start(rows, layer, in_, out,
                  [owners = std::move(owners), on_logits](int row, const Logits& logits) {
                    on_logits(owners[row].first, owners[row].second, logits);
                  });
    return rows.size();
  }

  llama::GraphTraits traits_;
  std::string kernels_;
  bool is_last_;
  bool on_gpu_;
  bool has_mtp_;
  std::size_t out_width_;
  llama::Runner runner_;
  std::vector<std::array<llama::Snapshot, kSnapshotKinds>> snapshots_;  // By slot.
  std::vector<float> in_;
  std::array<Started, 2> started_;
  std::size_t latest_ = 0;
  std::vector<float> outputs_;
};

}  // namespace

int max_batch_tokens(const model::Shape& shape, bool on_gpu) {
  if (on_gpu) return kMostBatchTokens;
  return std::clamp((1 << 21) / shape.traits.width, shape.traits.batch_tokens, kMostBatchTokens);
}

std::unique_ptr<Engine> load(const model::ModelFile& model, const Options& options) {
  return std::make_unique<ModelEngine>(model, options, runner_settings(model.shape(), options));
}

}  // namespace millrace::engine
