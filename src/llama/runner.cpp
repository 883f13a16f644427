#include "llama/runner.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "ggml-impl.h"
#include "llama-io.h"
#include "llama-memory-hybrid.h"
#include "llama/executor.h"
#include "llama/held_weights.h"
#include "llama/memory_kinds.h"
#include "llama/runtime.h"

namespace millrace::llama {
namespace {

static_assert(kMaxStageSequences == LLAMA_MAX_SEQ);

// Both leave out the layers of other stages.
class SnapshotWriter final : public llama_io_write_i {
 public:
  explicit SnapshotWriter(Snapshot* to) : to_(to) {}  // With null, it only counts.

  void write(const void* from, std::size_t count) override {
    if (to_ != nullptr) std::memcpy(to_->data() + bytes_, from, count);
    bytes_ += count;
  }
  void write_tensor(ggml_tensor* tensor, std::size_t offset, std::size_t count) override {
    if (is_absent(tensor)) return;
    if (to_ != nullptr) ggml_backend_tensor_get(tensor, to_->data() + bytes_, offset, count);
    bytes_ += count;
  }
  std::size_t n_bytes() override { return bytes_; }

 private:
  Snapshot* to_;
  std::size_t bytes_ = 0;
};

class SnapshotReader final : public llama_io_read_i {
 public:
  explicit SnapshotReader(const Snapshot& from) : from_(from) {}

  void read(void* to, std::size_t count) override { std::memcpy(to, take(count), count); }
  void read_tensor(ggml_tensor* tensor, std::size_t offset, std::size_t count) override {
    if (!is_absent(tensor)) ggml_backend_tensor_set(tensor, take(count), offset, count);
  }
  std::size_t n_bytes() override { return bytes_; }

 private:
  const char* take(std::size_t count) {
    MILLRACE_CHECK(count <= from_.size() - bytes_);
    return from_.data() + std::exchange(bytes_, bytes_ + count);
  }

  const Snapshot& from_;
  std::size_t bytes_ = 0;
};

// llama.cpp's exceptions, as ours.
template <typename Work>
auto guarded(const Work& work) {
  try {
    return work();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Error("llama.cpp: {} {}", error.what(), take_logged_error());
  }
}

}  // namespace

class Runner::Parts {
 public:
  Parts(const Outline& outline, const Anatomy& anatomy, const Settings& settings, const ReadWeight& read)
      : anatomy_(anatomy),
        settings_(settings),
        // ggml's flash attention would round an F32 cache to F16.
        model_(outline, settings.gpu, settings.kv_type, settings.tuning || settings.kv_type != GGML_TYPE_F32),
        placed_(load_without_weights(outline, cache_placement())),
        batches_(model_.model().hparams.n_pos_per_embd()),
        // Told of the cache, llama.cpp would check every pair of slots for each batch.
        batch_(anatomy.batch_tokens, model_.model().hparams.n_embd_inp(),
               model_.model().hparams.n_embd_inp_enc(), settings.slots, nullptr, outline.vocabulary,
               model_.model().hparams.n_pos_per_embd()),
        executor_(model_.context(), settings.gpu, settings.threads) {
    MILLRACE_CHECK(llama_max_parallel_sequences() == kMaxStageSequences);
    if (settings.group != nullptr) {
      model_.join(*settings.group, anatomy);
      shrink_to_share(*placed_, anatomy, settings.group->share());
    }
    cache_ = model_.make_cache(cache_shape(), placed_.get());
    if (settings.mtp) {
      model_.feed_mtp();
      mtp_cache_ = model_.make_cache(
          {settings.cells + kMostGuessedRows, settings.slots, anatomy.batch_tokens, true}, placed_.get());
    }
    model_.configure(cache_shape(), std::max(settings.context, settings.rope_context));
    weights_ = load_weights(model_, anatomy, weight_uses(), settings, read);
  }

  void run(std::span<const Row> rows, int entry, std::span<const float> in, std::span<float> out,
           const std::function<void(int, std::span<float>)>& on_logits) {
    const bool is_mtp = entry == model_.layers();
    const llama_memory_context_ptr pieces = divide(rows, is_mtp ? *mtp_cache_ : *cache_);
    do {
      if (!pieces->apply()) throw Error("the cache has no room for a batch");
      llama_ubatch piece = pieces->get_ubatch();
      if (is_mtp) piece.embd_state = states_of(piece, in);
      CutGraph& graph =
          executor_.prepare([&](CutGraph& known) { return known.fits(model_, entry, piece, *pieces); },
                            [&] { return cut(entry, piece, *pieces); });
      graph.set_inputs(piece, in);
      executor_.compute(graph, piece.n_tokens > 1);
      if (settings_.group != nullptr) settings_.group->check();
      graph.get_outputs(piece, out);
      if (graph.logits() == nullptr) continue;
      std::span<float> logits = executor_.logits(graph);
      const auto width = static_cast<std::size_t>(graph.logits()->ne[0]);
      if (settings_.group != nullptr && !gather_logits(logits, width)) continue;
      const bool has_every_row =
          graph.logits()->ne[1] == piece.n_tokens;  // Some graphs do, whatever is asked.
      std::size_t taken = 0;
      for (const int row : piece.data->batch_idxs) {
        if (rows[row].logits) on_logits(row, whole_row(logits.first(width), taken));
        if (!rows[row].logits && !has_every_row) continue;
        logits = logits.subspan(width);
        ++taken;
      }
    } while (pieces->next());
  }

  // Only a hybrid cache takes its sequences in any order.
  [[nodiscard]] const llama_memory_recurrent* states() const {
    const auto* hybrid = dynamic_cast<const llama_memory_hybrid*>(cache_.get());
    return hybrid != nullptr ? hybrid->get_mem_recr() : nullptr;
  }
  [[nodiscard]] int layers() const { return model_.layers(); }
  [[nodiscard]] llama_memory_i& mtp_cache() const { return *mtp_cache_; }

  void pretend(std::span<const Row> rows) {
    const llama_memory_context_ptr pieces = divide(rows, *cache_);
    while (pieces->apply() && pieces->next()) continue;
  }

  void touch_caches() {
    const WeightlessModel::Sample sample = model_.sample(*cache_, settings_.slots, 1);
    for (ggml_tensor* cache : Liveness(*sample.graph, model_).caches(model_)) {
      if (cache->data != nullptr) ggml_backend_tensor_memset(cache, 0, 0, ggml_nbytes(cache));
    }
  }

  void clear(int slot) {
    cache_->seq_rm(slot, -1, -1);
    if (mtp_cache_) mtp_cache_->seq_rm(slot, -1, -1);
  }

  [[nodiscard]] Snapshot snapshot(int slot) const {
    SnapshotWriter counter(nullptr);
    cache_->state_write(counter, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    Snapshot snapshot(counter.n_bytes());
    SnapshotWriter writer(&snapshot);
    cache_->state_write(writer, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    return snapshot;
  }

  void branch(int from, int to, int tokens, const Snapshot* snapshot) {
    // A cell that two sequences share is never reused, not even behind their windows, and a long sequence has
    // been through them all. A snapshot has only those that are still seen.
    if (from != to && snapshot == nullptr && anatomy_.computes_window) {
      const Snapshot end = this->snapshot(from);
      return branch(from, to, tokens, &end);
    }
    if (mtp_cache_ && from != to) mtp_cache_->seq_cp(from, to, -1, tokens);
    if (mtp_cache_) mtp_cache_->seq_rm(to, tokens, -1);
    if (from != to) {
      cache_->seq_cp(from, to, -1, anatomy_.needs_snapshots ? -1 : tokens);
      const llama_memory_context_ptr copies = cache_->init_update(&model_.context(), false);
      if (copies->get_status() == LLAMA_MEMORY_STATUS_SUCCESS && !copies->apply())
        throw Error("cannot copy a cache");
    }
    if (snapshot != nullptr) {
      SnapshotReader reader(*snapshot);
      cache_->state_read(reader, to, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    }
    if (!cache_->seq_rm(to, tokens, -1)) throw Error("the cache cannot go back to token {}", tokens);
  }

 private:
  float* states_of(const llama_ubatch& piece, std::span<const float> in) {
    const std::size_t width = anatomy_.width;
    states_.clear();
    for (const int row : piece.data->batch_idxs)
      std::ranges::copy(in.subspan(row * width, width), std::back_inserter(states_));
    return states_.data();
  }

  // Whether this is the leader, which then has the other members' parts of the vocabulary.
  bool gather_logits(std::span<const float> own, std::size_t width) {
    GroupShare share = settings_.group->share();
    const bool leads = share.member == 0;
    const Split& vocabulary = *model_.cutouts().at(model_.model().output).first;
    logit_rows_ = own.size() / width;
    other_logits_.resize(leads ? share.members() : 0);
    for (share.member = 1; share.member < std::ssize(other_logits_); ++share.member)
      other_logits_[share.member].resize(logit_rows_ * cutout_of(vocabulary, share, 1).size());
    settings_.group->gather(own, other_logits_);
    settings_.group->check();
    return leads;
  }

  std::span<float> whole_row(std::span<float> own, std::size_t row) {
    if (settings_.group != nullptr) {
      row_.assign(own.begin(), own.end());
      for (const std::span<const float> part : other_logits_) {
        const auto piece = part.subspan(row * part.size() / logit_rows_, part.size() / logit_rows_);
        row_.insert(row_.end(), piece.begin(), piece.end());
      }
      own = row_;
    }
    return own.first(std::min<std::size_t>(own.size(), batch_.n_vocab));
  }

  // Into the pieces that the cache wants computed together.
  llama_memory_context_ptr divide(std::span<const Row> rows, llama_memory_i& cache) {
    batch_.clear();
    for (const Row& row : rows) {
      const int index = batch_.add_token(row.slot);
      const llama_pos position[GGML_MROPE_SECTIONS] = {row.position, row.position, row.position, 0};
      const bool taken = index >= 0 && batch_.set_token_id(index, row.token) &&
                         batch_.set_token_pos(index, position) && batch_.set_output(index, row.logits);
      MILLRACE_CHECK(taken);
    }
    if (!batches_.init(batch_, model_.model().vocab, false))
      throw Error("a bad batch: {}", take_logged_error());
    llama_memory_context_ptr pieces = cache.init_batch(batches_, anatomy_.batch_tokens, false);
    if (!pieces || pieces->get_status() != LLAMA_MEMORY_STATUS_SUCCESS)
      throw Error("the cache has no room for a batch");
    return pieces;
  }

  [[nodiscard]] Placement cache_placement() const {
    const int all = static_cast<int>(model_.model().hparams.n_layer_all) + 1;  // With the head.
    const int end = settings_.layers.end == model_.layers() ? all : settings_.layers.end;
    const auto share = [](int layers) { return static_cast<float>(layers); };
    return {{absent_device(), settings_.gpu != nullptr ? settings_.gpu : lazy_host_device(), absent_device()},
            {share(settings_.layers.begin), share(end - settings_.layers.begin), share(all - end)}};
  }

  [[nodiscard]] CacheShape cache_shape() const {
    const bool apart = std::ranges::any_of(anatomy_.layers, [](const Layer& layer) {
      return layer.per_sequence_token.kv_values + layer.per_sequence_token.other_bytes > 0;
    });
    return {apart ? settings_.context : settings_.cells, settings_.slots, anatomy_.batch_tokens};
  }

  [[nodiscard]] WeightUses weight_uses() const {
    WeightUses uses;
    for (const int tokens : {7, 1}) {
      const WeightlessModel::Sample sample = model_.sample(*cache_, settings_.slots, tokens);
      const Liveness liveness(*sample.graph, model_);
      const int begin = liveness.point(settings_.layers.begin);
      find_weight_uses(liveness.nodes_between(begin, begin, liveness.point(settings_.layers.end)), model_,
                       uses);
    }
    if (mtp_cache_) {
      const WeightlessModel::Sample sample = model_.sample(*mtp_cache_, 1, 1, true);
      find_weight_uses(Liveness(*sample.graph, model_).nodes(), model_, uses);
    }
    return uses;
  }

  [[nodiscard]] std::unique_ptr<CutGraph> cut(int entry, const llama_ubatch& batch,
                                              const llama_memory_context_i& cache) const {
    auto graph =
        std::make_unique<CutGraph>(model_, anatomy_, settings_.layers, entry, batch, cache, settings_.tuning);
    for (const ggml_tensor* leaf : std::span(graph->nodes()->leafs, graph->nodes()->n_leafs)) {
      if (is_absent(leaf) || (leaf->buffer != nullptr && leaf->data == nullptr))
        throw Error("the batch needs {}, which is not on this stage", leaf->name);
    }
    return graph;
  }

  const Anatomy& anatomy_;
  Settings settings_;
  WeightlessModel model_;
  llama_model_ptr placed_;  // The same model, only to tell the cache where each layer's part goes.
  llama_memory_ptr cache_;
  llama_memory_ptr mtp_cache_;
  llama_batch_allocr batches_;
  llama_batch_ext batch_;
  std::vector<ggml_backend_buffer_ptr> weights_;
  Executor executor_;
  std::vector<float> states_;
  std::vector<std::vector<float>> other_logits_;
  std::size_t logit_rows_ = 0;
  std::vector<float> row_;
};

Runner::Runner(const Outline& outline, const Anatomy& anatomy, const Settings& settings,
               const ReadWeight& read)
    : parts_(guarded([&] { return std::make_unique<Parts>(outline, anatomy, settings, read); })) {}

Runner::~Runner() = default;

void Runner::run(std::span<const Row> rows, int entry_layer, std::span<const float> in, std::span<float> out,
                 const std::function<void(int, std::span<float>)>& on_logits) {
  guarded([&] { parts_->run(rows, entry_layer, in, out, on_logits); });
}

void Runner::run_mtp(std::span<const Row> rows, std::span<const float> in, std::span<float> out,
                     const std::function<void(int, std::span<float>)>& on_logits) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i == 0 || rows[i - 1].slot != rows[i].slot) shorten_mtp(rows[i].slot, rows[i].position);
  }
  run(rows, parts_->layers(), in, out, on_logits);
}

int Runner::mtp_length(int slot) const { return parts_->mtp_cache().seq_pos_max(slot) + 1; }

void Runner::shorten_mtp(int slot, int tokens) { parts_->mtp_cache().seq_rm(slot, tokens, -1); }

std::vector<std::size_t> Runner::cheapest_order(std::span<const int> slots) const {
  std::vector<std::size_t> order(slots.size());
  std::iota(order.begin(), order.end(), 0);
  const llama_memory_recurrent* states = parts_->states();
  if (states == nullptr || slots.empty()) return order;
  // A sequence that has no cell yet counts as beyond them all.
  const auto cell = [&](std::size_t i) -> std::size_t {
    return static_cast<unsigned>(states->cells[slots[i]].tail);
  };
  std::ranges::stable_sort(order, {}, cell);
  const std::size_t first = cell(order[0]);
  // From the back, so that each goes to a place that is not needed by another.
  for (std::size_t i = order.size(); i-- > 0;) {
    if (const std::size_t place = cell(order[i]) - first; place > i && place < order.size())
      std::swap(order[i], order[place]);
  }
  return order;
}

void Runner::pretend(std::span<const Row> rows) {
  guarded([&] { parts_->pretend(rows); });
}

void Runner::touch_caches() { parts_->touch_caches(); }

void Runner::clear(int slot) { parts_->clear(slot); }

Snapshot Runner::snapshot(int slot) {
  return guarded([&] { return parts_->snapshot(slot); });
}

void Runner::branch(int from, int to, int tokens, const Snapshot* snapshot) {
  guarded([&] { parts_->branch(from, to, tokens, snapshot); });
}

}  // namespace millrace::llama
