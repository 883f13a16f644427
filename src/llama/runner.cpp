#include "llama/runner.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "ggml-impl.h"
#include "llama-memory-hybrid.h"
#include "llama-moe-cache.h"
#include "llama/held_weights.h"
#include "llama/logit_reader.h"
#include "llama/memory_kinds.h"
#include "llama/run_limits.h"
#include "llama/runtime.h"
#include "llama/segment_copier.h"
#include "llama/snapshots.h"

namespace millrace::llama {
namespace {

static_assert(kMaxStageSequences == LLAMA_MAX_SEQ);

constexpr double kMostStagedBytes = 256e6;

// Runs `work`, and turns llama.cpp's exceptions into Error.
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
  Parts(const Outline& outline, const GraphTraits& traits, const Settings& settings, const ReadWeight& read)
      : traits_(traits),
        settings_(settings),
        // ggml's flash attention would round an F32 cache to F16.
        model_(outline, settings.gpus, settings.kv_type,
               (settings.rewriter != nullptr && settings.gpus.empty()) || settings.kv_type != GGML_TYPE_F32),
        placed_(load_without_weights(outline, cache_placement())),
        batches_(model_.model().hparams.n_pos_per_embd()),
        // The batch is not given the cache, since llama.cpp would then check every pair of slots for each
        // batch.
        batch_(most_tokens(), model_.model().hparams.n_embd_inp(), model_.model().hparams.n_embd_inp_enc(),
               settings.slots, nullptr, outline.vocabulary, model_.model().hparams.n_pos_per_embd()),
        logits_(model_, outline.vocabulary) {
    MILLRACE_CHECK(llama_max_parallel_sequences() == kMaxStageSequences);
    if (settings.group != nullptr) {
      model_.join(*settings.group, traits);
      shrink_to_share(*placed_, traits, settings.group->share());
    }
    cache_ = model_.make_cache(cache_shape(), placed_.get());
    if (settings.mtp_states > 0) {
      model_.feed_mtp(settings.mtp_states, ggml_backend_dev_buffer_type(cache_device()));
      CacheShape shape = cache_shape();
      shape.cells += kMostGuessedRows;
      shape.mtp = true;
      mtp_cache_ = model_.make_cache(shape, placed_.get());
    }
    model_.configure(cache_shape(), std::max(settings.context, settings.rope_context));
    weights_ = load_weights(model_, traits, weight_uses(), settings, read);
    if (model_.gpu() != nullptr) {
      prepare_gpu();
    } else {
      executor_ = cpu_executor(model_.context(), settings.threads);
    }
  }

  void start(std::span<const Row> rows, int entry, std::span<const float> in, std::span<float> out,
             const RowHandler& on_logits) try {
    const bool is_mtp = entry == model_.layers();
    for (std::size_t first = 0, count = 0; first < rows.size(); first += count) {
      count = limits_.count_within(rows.subspan(first), setup_);
      const llama_memory_context_ptr pieces =
          divide(rows.subspan(first, count), is_mtp ? *mtp_cache_ : *cache_);
      do {
        if (!pieces->apply()) throw Error("the cache has no room for a batch");
        // Makes the indices count among all of the caller's rows.
        for (std::int32_t& row : pieces->get_ubatch().data->batch_idxs)
          row += static_cast<std::int32_t>(first);
        Microbatch batch(*pieces, lists_, setup_.reach);
        if (!executor_->has_taken_inputs()) finish();
        CutGraph& graph = graph_for(entry, batch);
        graph.set_inputs(batch, rows, in, lists_);
        finish();
        executor_->launch(graph);
        running_ = describe_run(graph, batch, rows, out, on_logits);
        copier_.collect();
      } while (pieces->next());
    }
  } catch (...) {
    if (std::exchange(running_, {})) executor_->wait();
    throw;
  }

  void finish() {
    copier_.wait();
    const std::optional<Run> run = std::exchange(running_, {});
    if (!run) return;
    executor_->wait();
    if (settings_.group != nullptr) settings_.group->check();
    run->graph->get_outputs(run->rows, run->out, [&](const ggml_tensor* tensor) {
      return static_cast<const float*>(executor_->result(tensor));
    });
    if (run->graph->logits() != nullptr)
      logits_.read(*run->graph, *executor_, run->wanted, run->temperatures, run->on_logits);
  }

  // The recurrent states of a hybrid cache, or null. Only a hybrid cache takes its sequences in any order.
  [[nodiscard]] const llama_memory_recurrent* states() const {
    const auto* hybrid = dynamic_cast<const llama_memory_hybrid*>(cache_.get());
    return hybrid != nullptr ? hybrid->get_mem_recr() : nullptr;
  }
  [[nodiscard]] int layers() const { return model_.layers(); }
  [[nodiscard]] int mtp_length(int slot) const { return mtp_cache_->seq_pos_max(slot) + 1; }

  void shorten_mtp(int slot, int tokens) {
    mtp_cache_->seq_rm(slot, tokens, -1);
    lists_.forget(slot, tokens);
  }

  void pretend(std::span<const Row> rows) {
    finish();
    for (std::size_t count = 0; !rows.empty(); rows = rows.subspan(count)) {
      count = std::min<std::size_t>(rows.size(), most_tokens());
      for (llama_memory_i* cache : {cache_.get(), mtp_cache_.get()}) {
        if (cache == nullptr) continue;
        const llama_memory_context_ptr pieces = divide(rows.first(count), *cache);
        while (pieces->apply() && pieces->next()) continue;
      }
    }
  }

  void collect_segments() { copier_.collect(); }

  void read_segment(int slot, const Segment& segment, LayerRange held, const SegmentHandler& then) {
    std::vector<Strip> strips = CacheLayout(*cache_, traits_).strips(slot, segment, held);
    std::ranges::move(mtp_strips(slot, segment, held), std::back_inserter(strips));
    if (copier_.start_reading(strips, held, then)) return;
    finish();
    copier_.collect();
    then(copier_.read(strips, held));
  }

  void write_segment(int slot, const Segment& segment, const SegmentBytes& bytes) {
    finish();
    const CacheLayout layout(*cache_, traits_);
    copier_.write(layout.strips(slot, segment, bytes.range()), mtp_strips(slot, segment, bytes.range()),
                  bytes, traits_.has_mtp && bytes.range().end == layers());
    layout.note_written(slot);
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
    lists_.forget(slot);
  }

  void snapshot(int slot, Snapshot& into, bool frequent) {
    finish();
    take_snapshot(*cache_, slot, into, frequent && rooms_ ? rooms_->room_for(slot) : nullptr);
  }

  void branch(int from, int to, int tokens, const Snapshot* snapshot) {
    // With a window, a fork goes through a snapshot, which has only the cells that are still seen. A cell
    // that two sequences share is never reused, not even behind their windows, and a long sequence has been
    // through all of the cells.
    if (from != to && snapshot == nullptr && traits_.computes_window) {
      Snapshot end;
      this->snapshot(from, end, false);
      return branch(from, to, tokens, &end);
    }
    // Without snapshots only the records of cells change, which a running batch no longer needs.
    if (traits_.needs_snapshots) finish();
    lists_.forget(to, from == to && snapshot == nullptr ? tokens : 0);
    if (mtp_cache_ && from != to) mtp_cache_->seq_cp(from, to, -1, tokens);
    if (mtp_cache_) mtp_cache_->seq_rm(to, tokens, -1);
    if (from != to) {
      cache_->seq_cp(from, to, -1, traits_.needs_snapshots ? -1 : tokens);
      const llama_memory_context_ptr copies = cache_->init_update(&model_.context(), false);
      if (copies->get_status() == LLAMA_MEMORY_STATUS_SUCCESS && !copies->apply())
        throw Error("cannot copy a cache");
    }
    if (snapshot != nullptr) restore_snapshot(*cache_, to, *snapshot);
    if (!cache_->seq_rm(to, tokens, -1)) throw Error("the cache cannot go back to token {}", tokens);
  }

 private:
  // A graph that has been launched, and where its results go.
  struct Run {
    const CutGraph* graph;
    std::vector<std::int32_t> rows;
    std::vector<int> wanted;  // `wanted` and `temperatures` are as LogitReader::read() takes them.
    std::vector<float> temperatures;
    std::span<float> out;
    RowHandler on_logits;
  };

  static Run describe_run(const CutGraph& graph, Microbatch& batch, std::span<const Row> rows,
                          std::span<float> out, const RowHandler& on_logits) {
    Run run{.graph = &graph, .rows = batch.rows(), .out = out, .on_logits = on_logits};
    // Some graphs have logits for every token, whatever is asked.
    const bool has_every_row = graph.logits() != nullptr && graph.logits()->ne[1] == graph.shape().tokens;
    for (std::size_t i = 0; i < run.rows.size(); ++i) {
      if (batch.padded().output[i] == 0 && !has_every_row) continue;
      const Row& row = rows[run.rows[i]];
      run.wanted.push_back(row.logits ? run.rows[i] : -1);
      run.temperatures.push_back(row.temperature);
    }
    return run;
  }

  // The MTP layer's rows are stored with the last layer, if its cache has got that far.
  [[nodiscard]] std::vector<Strip> mtp_strips(int slot, const Segment& segment, LayerRange held) const {
    if (!mtp_cache_ || held.end != layers() || mtp_length(slot) < segment.end) return {};
    std::vector<Strip> strips =
        CacheLayout(*mtp_cache_, traits_).strips(slot, segment, {layers(), layers() + 1});
    for (Strip& strip : strips) strip.layer = layers() - 1;
    return strips;
  }

  // Pinned memory for the segments of one batch, and one checkpoint.
  [[nodiscard]] std::size_t staging_bytes() const {
    const double token_bytes = cache_bytes(traits_, settings_, &Layer::per_token) +
                               cache_bytes(traits_, settings_, &Layer::per_sequence_token);
    return static_cast<std::size_t>(
        std::min(kMostStagedBytes,
                 most_tokens() * token_bytes + cache_bytes(traits_, settings_, &Layer::per_sequence)));
  }

  void prepare_gpu() {
    llama_context& context = model_.context();
    if (settings_.expert_cache_bytes > 0) {
      context.moe_cache =
          std::make_unique<llama_moe_cache>(model_.model(), false, context.backend_ptrs, context.backend_buft,
                                            settings_.expert_cache_bytes, 0.0F);
    }
    // Bands take the place of llama.cpp's own lists of cells, if the model and its MTP layer both allow them.
    const bool lists_cells = std::exchange(context.cparams.fused_kv_rows, false);
    const auto reach_in = [&](llama_memory_i& cache, bool is_mtp) {
      if (plain_caches(*cache.init_full()).empty()) return std::optional<Reach>();
      return reach_for(*model_.sample(cache, 1, 2, is_mtp).graph, lists_cells);
    };
    setup_.reach = reach_in(*cache_, false);
    if (mtp_cache_ && reach_in(*mtp_cache_, true) != setup_.reach) setup_.reach.reset();
    // ggml cannot tell which GPU has what part of a cache that is copied as plain words.
    if (model_.spans_gpus() && setup_.reach != Reach::kListed) setup_.reach.reset();
    context.cparams.fused_kv_rows = lists_cells && !setup_.reach;
    if (setup_.reach) set_aside_spare_cells(*cache_);
    if (setup_.reach && mtp_cache_) set_aside_spare_cells(*mtp_cache_);

    if (!model_.spans_gpus() && settings_.group == nullptr) {
      if (traits_.needs_snapshots) rooms_.emplace(model_.gpu(), traits_, settings_);
      copier_.stage_through(context.backend_ptrs.front(), context.backend_buft.back(), staging_bytes());
    }
    auto executor = std::make_unique<GpuExecutor>(context, settings_);
    if (settings_.working_bytes > 0) limits_ = reserve_working_memory(setup_, *cache_, *executor);
    executor_ = std::move(executor);
  }

  CutGraph& graph_for(int entry, Microbatch& batch) {
    if (CutGraph* known = executor_->find(entry, batch)) return *known;
    const bool is_seated = batch.take_shape(batch.tightest_shape());
    MILLRACE_CHECK(is_seated);
    auto graph =
        std::make_unique<CutGraph>(setup_, entry, batch.tightest_shape(), batch.padded(), batch.context());
    for (const ggml_tensor* leaf : std::span(graph->nodes()->leafs, graph->nodes()->n_leafs)) {
      if (is_absent(leaf) || (leaf->buffer != nullptr && leaf->data == nullptr))
        throw Error("the batch needs {}, which is not on this stage", leaf->name);
    }
    finish();
    return executor_->keep(std::move(graph));
  }

  // Divides the rows into the microbatches that the cache wants computed together.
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
    llama_memory_context_ptr pieces = cache.init_batch(batches_, most_tokens(), false);
    if (!pieces || pieces->get_status() != LLAMA_MEMORY_STATUS_SUCCESS)
      throw Error("the cache has no room for a batch");
    return pieces;
  }

  [[nodiscard]] int most_tokens() const {
    return settings_.working_bytes > 0 ? most_gpu_tokens(traits_) : traits_.batch_tokens;
  }

  [[nodiscard]] ggml_backend_dev_t cache_device() const {
    return model_.gpu() != nullptr ? model_.gpu() : lazy_host_device();
  }

  [[nodiscard]] Placement cache_placement() const {
    const int all = static_cast<int>(model_.model().hparams.n_layer_all) + 1;  // With the head.
    const int end = settings_.layers.end == model_.layers() ? all : settings_.layers.end;
    const auto share = [](int layers) { return static_cast<float>(layers); };
    return {{absent_device(), cache_device(), absent_device()},
            {share(settings_.layers.begin), share(end - settings_.layers.begin), share(all - end)}};
  }

  [[nodiscard]] CacheShape cache_shape() const {
    const bool apart = std::ranges::any_of(traits_.layers, [](const Layer& layer) {
      return layer.per_sequence_token.kv_values + layer.per_sequence_token.other_bytes > 0;
    });
    const int spare = model_.gpu() != nullptr && !apart ? 1 : 0;  // A cell for padding.
    return {(apart ? settings_.context : settings_.cells) + spare, settings_.slots, most_tokens() + spare};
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

  const GraphTraits& traits_;
  Settings settings_;
  WeightlessModel model_;
  llama_model_ptr placed_;  // The same model, only to tell the cache where each layer's part goes.
  llama_memory_ptr cache_;
  llama_memory_ptr mtp_cache_;
  llama_batch_allocr batches_;
  llama_batch_ext batch_;
  std::vector<ggml_backend_buffer_ptr> weights_;
  GraphSetup setup_{model_, traits_, settings_};
  RunLimits limits_ = usual_limits(traits_);
  CellLists lists_;
  std::optional<SnapshotRooms> rooms_;
  SegmentCopier copier_{settings_.group, traits_.delta_size,
                        settings_.rewriter != nullptr&& settings_.gpus.empty()
                            ? settings_.rewriter->delta_band(traits_.delta_size)
                            : 1};
  LogitReader logits_;
  std::unique_ptr<Executor> executor_;
  std::optional<Run> running_;
};

Runner::Runner(const Outline& outline, const GraphTraits& traits, const Settings& settings,
               const ReadWeight& read)
    : parts_(guarded([&] { return std::make_unique<Parts>(outline, traits, settings, read); })) {}

Runner::~Runner() = default;

void Runner::run(std::span<const Row> rows, int entry_layer, std::span<const float> in, std::span<float> out,
                 const RowHandler& on_logits) {
  start(rows, entry_layer, in, out, on_logits);
  finish();
}

void Runner::start(std::span<const Row> rows, int entry_layer, std::span<const float> in,
                   std::span<float> out, const RowHandler& on_logits) {
  guarded([&] { parts_->start(rows, entry_layer, in, out, on_logits); });
}

void Runner::finish() {
  guarded([&] {
    parts_->finish();
    parts_->collect_segments();
  });
}

void Runner::run_mtp(std::span<const Row> rows, const RowHandler& on_logits) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i == 0 || rows[i - 1].slot != rows[i].slot) shorten_mtp(rows[i].slot, rows[i].position);
  }
  run(rows, parts_->layers(), {}, {}, on_logits);
}

int Runner::mtp_length(int slot) const { return parts_->mtp_length(slot); }

void Runner::shorten_mtp(int slot, int tokens) { parts_->shorten_mtp(slot, tokens); }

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
  // The slots are placed from the back, so that each goes to a place that no other needs.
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

void Runner::snapshot(int slot, Snapshot& into, bool frequent) {
  guarded([&] { parts_->snapshot(slot, into, frequent); });
}

void Runner::read_segment(int slot, const Segment& segment, LayerRange layers,
                          const std::function<void(SegmentBytes)>& then) {
  guarded([&] { parts_->read_segment(slot, segment, layers, then); });
}

void Runner::write_segment(int slot, const Segment& segment, const SegmentBytes& bytes) {
  guarded([&] { parts_->write_segment(slot, segment, bytes); });
}

void Runner::branch(int from, int to, int tokens, const Snapshot* snapshot) {
  guarded([&] { parts_->branch(from, to, tokens, snapshot); });
}

}  // namespace millrace::llama
