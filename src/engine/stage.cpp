#include "engine/stage.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "engine/cpu/operations.h"
#include "engine/devices.h"
#include "engine/network.h"

namespace millrace::engine {
namespace {

constexpr std::int64_t kMegabyte = 1'000'000;
constexpr std::int64_t kLoadingBytes = 64 * kMegabyte;
constexpr std::int64_t kLogitBytes = 20 * kMegabyte;
constexpr std::int64_t kGatheredBytes = 512 * kMegabyte;

PagedEngine::Limits limits_of(const model::Shape& shape, const Options& options) {
  const LayerRange layers = options.layers;
  if (layers.empty() || layers.begin < 0 || layers.end > shape.layers) {
    throw InputError("[{}, {}] is not a range of the model's {} layers", layers.begin, layers.end,
                     shape.layers);
  }
  return {layers, shape.width, shape.vocabulary, shape.context, max_batch_tokens(shape), options.kv_blocks};
}

std::uint64_t block_bytes(const model::Shape& shape, const Options& options) {
  return kv_block_bytes(shape, resolve_kv_type(options.kv_type, shape));
}

int tokens_per_pass(const model::Shape& shape, bool cpu) {
  const std::int64_t dense = 3 * shape.feed_forward;
  const std::int64_t routed = shape.active_experts * (3 * shape.expert_feed_forward + 2 * shape.width);
  const std::int64_t values =
      4 * shape.width + std::max<std::int64_t>({dense, routed, 4 * shape.heads * shape.head_size});
  return std::clamp<std::int64_t>((cpu ? 32 : 256) * kMegabyte / (values * 4), 16, cpu ? 256 : 512);
}

}  // namespace

Stage::Stage(const WeightSource& source, const Options& options)
    : PagedEngine(limits_of(source.shape, options)),
      shape_(source.shape),
      backend_(options.device, options.threads),
      kernels_(find_device(options.device).kernels),
      // The KV cache is still untouched, so its budget is free to use.
      weights_(source, layers(), backend_,
               kLoadingBytes + block_bytes(shape_, options) * options.kv_blocks * layers().size()),
      pass_tokens_(tokens_per_pass(shape_, backend_.is_cpu())),
      pass_blocks_(backend_.kernels() != nullptr ? std::numeric_limits<std::int64_t>::max()
                                                 : kGatheredBytes / block_bytes(shape_, options)),
      layer_graph_(backend_, tensors_per_layer(shape_) * layers().size()),
      head_graph_(backend_, tensors_per_layer(shape_)) {
  const KvSize kv{resolve_kv_type(options.kv_type, shape_), layers().size(), options.kv_blocks};
  operations_ = backend_.kernels() != nullptr
                    ? cpu::make_operations(shape_, weights_, kv, *backend_.kernels())
                    : make_ggml_operations(shape_, weights_, kv, backend_);
  rows_.reserve(static_cast<std::size_t>(max_batch_tokens(shape_)) * shape_.width);
}

std::vector<std::span<const float>> Stage::run(std::span<const Entry> batch, const LogitsHandler& on_logits) {
  for (const BlockTable::Copy& copy : admit(batch)) operations_->copy_block(copy.from, copy.to);

  std::vector<std::size_t> order(batch.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return batch[i].layer; });

  const std::size_t width = shape_.width;
  std::vector<std::span<const float>> outputs(batch.size());
  rows_.clear();  // It never outgrows what was reserved, so the spans stay good.
  for (const std::size_t i : order) {
    const Entry& entry = batch[i];
    const std::size_t start = rows_.size();
    if (entry.layer != 0) rows_.insert(rows_.end(), entry.activations.begin(), entry.activations.end());
    rows_.resize(start + entry.tokens * width);
    outputs[i] = std::span(rows_).subspan(start);
    for (int t = 0; t < entry.tokens && entry.layer == 0; ++t) {
      weights_.embed(entry.token_ids[t], entry.position + t,
                     std::span(rows_).subspan(start + t * width, width));
    }
  }
  run_layers(batch, order);
  if (weights_.head.empty()) return outputs;
  report_logits(batch, outputs, on_logits);
  return std::vector<std::span<const float>>(batch.size());
}

void Stage::run_layers(std::span<const Entry> batch, std::span<const std::size_t> order) {
  std::span<float> waiting = rows_;
  const int tokens = waiting.size() / shape_.width;
  const int passes = std::max(1, (tokens + pass_tokens_ - 1) / pass_tokens_);
  const int even_share = (tokens + passes - 1) / passes;

  Pass pass;
  int rows = 0;
  std::int64_t blocks = 0;
  const auto flush = [&] {
    if (pass.empty()) return;
    run_pass(pass, waiting.first(rows * shape_.width));
    waiting = waiting.subspan(rows * shape_.width);
    pass.clear();
    blocks = rows = 0;
  };
  for (const std::size_t i : order) {
    const Entry& entry = batch[i];
    const int seen = blocks_for(entry.position + entry.tokens);
    for (int done = 0; done < entry.tokens;) {
      if (rows == even_share || blocks + seen > pass_blocks_) flush();
      const int count = std::min(entry.tokens - done, even_share - rows);
      pass.push_back(
          {rows, count, entry.position + done, entry.layer - layers().begin, blocks_of(entry.sequence)});
      rows += count;
      done += count;
      blocks += seen;
    }
  }
  flush();
}

void Stage::run_pass(const Pass& pass, std::span<float> rows) {
  std::vector<int> entering(layers().size());
  for (const Slice& slice : pass) entering[slice.layer] += slice.tokens;
  Graph::Signature signature = entering;
  operations_->prepare(pass, signature);

  if (!layer_graph_.is_built_for(signature)) {
    const Network network{layer_graph_.restart(), shape_, weights_, *operations_};
    operations_->begin_graph(network.context);
    layer_inputs_.clear();
    ggml_tensor* x = nullptr;
    for (int layer = pass.front().layer; layer < layers().size(); ++layer) {
      if (entering[layer] > 0) {
        ggml_tensor* input = make_input(network.context, GGML_TYPE_F32, shape_.width, entering[layer]);
        layer_inputs_.push_back(input);
        x = x == nullptr ? input : ggml_concat(network.context, x, input, 1);
      }
      x = network.layer(layer, x);
    }
    layer_graph_.finish(x, std::move(signature));
  }

  operations_->upload();
  const float* next = rows.data();
  for (ggml_tensor* input : layer_inputs_) {
    ggml_backend_tensor_set(input, next, 0, ggml_nbytes(input));
    next += ggml_nelements(input);
  }
  ggml_backend_tensor_get(layer_graph_.compute(), rows.data(), 0, rows.size_bytes());
}

void Stage::report_logits(std::span<const Entry> batch, std::span<const std::span<const float>> outputs,
                          const LogitsHandler& on_logits) {
  struct Wanted {
    std::size_t entry;
    int row;
  };
  std::vector<Wanted> wanted;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    for (int row = 0; row < batch[i].logit_rows; ++row) wanted.push_back({i, row});
  }
  const std::size_t most =
      std::clamp<std::int64_t>((backend_.is_cpu() ? 1 : 2) * kLogitBytes / (shape_.vocabulary * 4L), 1, 128);
  const std::size_t chunks = (wanted.size() + most - 1) / most;
  const std::size_t width = shape_.width;
  std::vector<float> hidden;
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    const std::size_t first = wanted.size() * chunk / chunks;
    hidden.clear();
    for (std::size_t i = first; i < wanted.size() * (chunk + 1) / chunks; ++i) {
      const auto [entry, row] = wanted[i];
      const auto values = outputs[entry].last((batch[entry].logit_rows - row) * width).first(width);
      hidden.insert(hidden.end(), values.begin(), values.end());
    }
    run_head(hidden, [&](int row, std::span<float> logits) {
      on_logits(wanted[first + row].entry, wanted[first + row].row, logits);
    });
  }
}

void Stage::run_head(std::span<const float> hidden,
                     const std::function<void(int, std::span<float>)>& on_logits) {
  const int rows = hidden.size() / shape_.width;
  if (!head_graph_.is_built_for({rows})) {
    const Network network{head_graph_.restart(), shape_, weights_, *operations_};
    head_input_ = make_input(network.context, GGML_TYPE_F32, shape_.width, rows);
    head_graph_.finish(network.head(head_input_), {rows});
  }
  ggml_backend_tensor_set(head_input_, hidden.data(), 0, hidden.size_bytes());
  ggml_tensor* output = head_graph_.compute();
  std::span logits(static_cast<float*>(output->data), ggml_nelements(output));
  if (!backend_.is_cpu()) {
    logits_.resize(std::max(logits_.size(), logits.size()));
    ggml_backend_tensor_get(output, logits_.data(), 0, logits.size_bytes());
    logits = std::span(logits_).first(logits.size());
  }
  for (int row = 0; row < rows; ++row) on_logits(row, logits.subspan(row * output->ne[0], output->ne[0]));
}

void Stage::grow_without_computing(const Entry& entry) {
  admit({&entry, 1});
  if (!backend_.is_cpu()) return;
  // Memory that was never written is one shared page of zeros, which would be read too fast.
  for (const int block : blocks_of(entry.sequence)) operations_->copy_block(0, block);
}

}  // namespace millrace::engine
