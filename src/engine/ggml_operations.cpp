#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "engine/gather_plan.h"
#include "engine/operations.h"

namespace millrace::engine {
namespace {

// Of a longer row of integers, ggml's Vulkan get_rows copies only half.
constexpr int kMostWords = 512;

// The same bytes as contiguous rows of another type. ggml's get_rows converts what it copies, except
// integers.
ggml_tensor* retype(ggml_context* context, ggml_tensor* tensor, ggml_type type, std::int64_t columns) {
  ggml_tensor* view = ggml_view_1d(context, tensor, ggml_nelements(tensor), 0);
  view->type = type;
  view->nb[0] = ggml_type_size(type);
  view->nb[1] = ggml_row_size(type, columns);
  view->nb[2] = view->nb[3] = ggml_nbytes(tensor);
  view->ne[0] = columns;
  view->ne[1] = view->nb[2] / view->nb[1];
  return view;
}

// Stock ggml has only the setter that later versions deprecate.
void accumulate_in_f32(ggml_tensor* attention) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  ggml_flash_attn_ext_set_prec(attention, GGML_PREC_F32);
#pragma GCC diagnostic pop
}

// An input that the graph turned out not to use has no memory.
template <typename Value>
void upload_to(ggml_tensor* input, const std::vector<Value>& values) {
  if (input->buffer != nullptr) ggml_backend_tensor_set(input, values.data(), 0, ggml_nbytes(input));
}

// Only ggml's own operators, so that it runs on any backend. Each layer has one tensor of keys and one of
// values, with a row for each token.
class GgmlOperations final : public Operations {
 public:
  GgmlOperations(const model::Shape& shape, const Weights& weights, KvSize kv, const Backend& backend)
      : shape_(shape),
        weights_(weights),
        backend_(backend),
        type_(kv.type == KvType::kF32   ? GGML_TYPE_F32
              : kv.type == KvType::kF16 ? GGML_TYPE_F16
                                        : GGML_TYPE_Q8_0),
        context_(make_context(2 * kv.layers + 1)) {
    if (shape.head_size % ggml_blck_size(type_) != 0) {
      throw InputError("q8_0 KV on {} needs a head size that 32 divides, not {}", backend.name(),
                       shape.head_size);
    }
    for (int i = 0; i < 2 * kv.layers; ++i) {
      pools_.push_back(ggml_new_tensor_2d(context_.get(), type_, shape.kv_heads * shape.head_size,
                                          std::int64_t{kv.blocks} * kKvBlockTokens));
    }
    while (block_words() % pieces_ != 0 || block_words() / pieces_ > kMostWords) ++pieces_;
    const std::vector<float>& factors = shape.rope.frequency_factors;
    if (!factors.empty())
      frequency_factors_ = ggml_new_tensor_1d(context_.get(), GGML_TYPE_F32, factors.size());
    buffer_ = backend.allocate(context_.get(), "KV cache");
    ggml_backend_buffer_clear(buffer_.get(), 0);  // Masked values are still multiplied, by zero.
    if (!factors.empty()) upload_to(frequency_factors_, factors);
  }

  void prepare(const Pass& pass, Graph::Signature& signature) override {
    positions_.clear();
    slots_.clear();
    spans_.resize(pass.size());  // Not cleared: a graph that is used again keeps its inputs.
    std::size_t used = 0;
    for (std::size_t i = 0; i < pass.size(); ++i) {
      const Slice& slice = pass[i];
      for (int position = slice.position; position < slice.position + slice.tokens; ++position) {
        positions_.push_back(position);
        slots_.push_back(std::int64_t{slice.blocks[position / kKvBlockTokens]} * kKvBlockTokens +
                         position % kKvBlockTokens);
      }
      if (i + 1 < pass.size() && pass[i + 1].layer == slice.layer) continue;
      Span& span = spans_[used++];
      span.rows = slice.row + slice.tokens;
      span.calls = plan_attention(std::span(pass).first(i + 1));
      span.order.resize(span.rows);
      int place = 0;
      for (const AttentionCall& call : span.calls) {
        signature.insert(signature.end(), {span.rows, call.streams, call.queries, call.stream_blocks});
        for (const int row : call.rows) span.order[row] = place++;
      }
    }
    spans_.resize(used);
  }

  void begin_graph(ggml_context* context) override {
    for (Span& span : spans_) {
      span.positions = make_input(context, GGML_TYPE_I32, span.rows);
      span.slots = make_input(context, GGML_TYPE_I64, span.rows);
      span.order_input = make_input(context, GGML_TYPE_I32, span.rows);
      span.inputs.clear();
      for (const AttentionCall& call : span.calls) {
        span.inputs.push_back({make_input(context, GGML_TYPE_I32, call.rows.size()),
                               make_input(context, GGML_TYPE_I32, call.blocks.size() * pieces_),
                               make_input(context, GGML_TYPE_F16, call.stream_blocks * kKvBlockTokens,
                                          call.queries, call.streams)});
      }
    }
  }

  void upload() override {
    for (const Span& span : spans_) {
      upload_to(span.positions, positions_);
      upload_to(span.slots, slots_);
      upload_to(span.order_input, span.order);
      for (std::size_t i = 0; i < span.calls.size(); ++i) {
        upload_to(span.inputs[i].rows, span.calls[i].rows);
        upload_to(span.inputs[i].pieces, pieces_of(span.calls[i].blocks));
        upload_to(span.inputs[i].mask, span.calls[i].mask);
      }
    }
  }

  ggml_tensor* normalise(ggml_context* context, ggml_tensor* x, const NormWeights& norm) override {
    const bool centred = shape_.family->traits.norm == model::Norm::kLayer;
    x = ggml_mul(context, (centred ? ggml_norm : ggml_rms_norm)(context, x, shape_.norm_epsilon),
                 norm.weight);
    return norm.bias == nullptr ? x : ggml_add(context, x, norm.bias);
  }

  ggml_tensor* activate(ggml_context* context, ggml_tensor* gate, ggml_tensor* up) override {
    return gate != nullptr ? ggml_swiglu_split(context, gate, up) : ggml_gelu(context, up);
  }

  ggml_tensor* attend(ggml_context* context, int layer, ggml_tensor* query, ggml_tensor* key,
                      ggml_tensor* value) override {
    const Span& span = *std::ranges::find(spans_, query->ne[1], &Span::rows);
    query = transform(context, query, weights_.layers[layer].query_norm, span);
    key = transform(context, key, weights_.layers[layer].key_norm, span);
    ggml_tensor* keys = ggml_set_rows(context, pools_[2 * layer], key, span.slots);
    ggml_tensor* values = ggml_set_rows(context, pools_[2 * layer + 1], value, span.slots);
    if (span.calls.size() == 1)
      return attend_once(context, span.calls[0], span.inputs[0], query, keys, values);

    const auto part = [&](int i) {
      return attend_once(context, span.calls[i], span.inputs[i],
                         ggml_get_rows(context, query, span.inputs[i].rows), keys, values);
    };
    return ggml_get_rows(context, ggml_concat(context, part(0), part(1), 1), span.order_input);
  }

  void copy_block(int from, int to) override {
    std::vector<char> bytes(pools_[0]->nb[1] * kKvBlockTokens);
    for (ggml_tensor* pool : pools_) {
      ggml_backend_tensor_get(pool, bytes.data(), from * bytes.size(), bytes.size());
      ggml_backend_tensor_set(pool, bytes.data(), to * bytes.size(), bytes.size());
    }
  }

 private:
  struct CallInputs {
    ggml_tensor* rows;
    ggml_tensor* pieces;
    ggml_tensor* mask;
  };
  // The layers from one entry layer to the next, which see the same rows.
  struct Span {
    int rows = 0;
    std::vector<AttentionCall> calls;
    std::vector<std::int32_t> order;  // Where each row is among the calls' results.
    ggml_tensor* positions = nullptr;
    ggml_tensor* slots = nullptr;
    ggml_tensor* order_input = nullptr;
    std::vector<CallInputs> inputs;
  };

  [[nodiscard]] int block_words() const { return pools_[0]->nb[1] * kKvBlockTokens / sizeof(std::int32_t); }

  [[nodiscard]] std::vector<std::int32_t> pieces_of(const std::vector<std::int32_t>& blocks) const {
    std::vector<std::int32_t> pieces(blocks.size() * pieces_);
    for (std::size_t i = 0; i < pieces.size(); ++i) pieces[i] = blocks[i / pieces_] * pieces_ + i % pieces_;
    return pieces;
  }

  // Returns contiguous rows.
  ggml_tensor* transform(ggml_context* context, ggml_tensor* x, const NormWeights& norm, const Span& span) {
    const std::int64_t columns = x->ne[0];
    if (!ggml_is_contiguous(x)) x = ggml_cont(context, x);
    x = ggml_reshape_3d(context, x, shape_.head_size, columns / shape_.head_size, span.rows);
    if (norm.weight != nullptr) x = normalise(context, x, norm);
    if (const model::Positions positions = shape_.family->traits.positions;
        positions != model::Positions::kLearned) {
      const model::Rope& rope = shape_.rope;
      const int mode =
          positions == model::Positions::kRopeHalves ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL;
      x = ggml_rope_ext(context, x, span.positions, frequency_factors_, rope.dimensions, mode,
                        rope.original_context, rope.base, rope.frequency_scale, rope.extrapolation,
                        rope.attention_factor, rope.beta_fast, rope.beta_slow);
    }
    return ggml_reshape_2d(context, x, columns, span.rows);
  }

  ggml_tensor* attend_once(ggml_context* context, const AttentionCall& call, const CallInputs& inputs,
                           ggml_tensor* query, ggml_tensor* keys, ggml_tensor* values) {
    // To [head size, tokens, heads, streams].
    const auto by_head = [&](ggml_tensor* rows, int heads, int tokens) {
      return ggml_permute(
          context, ggml_reshape_4d(context, rows, shape_.head_size, heads, tokens, call.streams), 0, 2, 1, 3);
    };
    const auto gather = [&](ggml_tensor* pool) {
      ggml_tensor* pieces = retype(context, pool, GGML_TYPE_I32, block_words() / pieces_);
      ggml_tensor* rows = retype(context, ggml_get_rows(context, pieces, inputs.pieces), type_, pool->ne[0]);
      return by_head(rows, shape_.kv_heads, call.stream_blocks * kKvBlockTokens);
    };
    query = by_head(query, shape_.heads, call.queries);
    keys = gather(keys);
    values = gather(values);
    const float scale = 1 / std::sqrt(static_cast<float>(shape_.head_size));

    ggml_tensor* result = ggml_flash_attn_ext(context, query, keys, values, inputs.mask, scale, 0, 0);
    accumulate_in_f32(result);
    // Flash attention rounds F32 keys to F16 on GPUs, and lacks some head sizes.
    if (type_ == GGML_TYPE_F32 ||
        (type_ == GGML_TYPE_F16 && !ggml_backend_dev_supports_op(backend_.device(), result))) {
      ggml_tensor* weights =
          ggml_soft_max_ext(context, ggml_mul_mat(context, keys, query), inputs.mask, scale, 0);
      result = ggml_mul_mat(context, ggml_cont(context, ggml_transpose(context, values)), weights);
      result = ggml_cont(context, ggml_permute(context, result, 0, 2, 1, 3));
    }
    return ggml_reshape_2d(context, result, shape_.heads * shape_.head_size, call.rows.size());
  }

  const model::Shape& shape_;
  const Weights& weights_;
  const Backend& backend_;
  ggml_type type_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr buffer_;
  std::vector<ggml_tensor*> pools_;  // Each layer's keys, then its values.
  int pieces_ = 1;                   // That a block is copied in.
  ggml_tensor* frequency_factors_ = nullptr;

  std::vector<std::int32_t> positions_;
  std::vector<std::int64_t> slots_;
  std::vector<Span> spans_;
};

}  // namespace

std::unique_ptr<Operations> make_ggml_operations(const model::Shape& shape, const Weights& weights, KvSize kv,
                                                 const Backend& backend) {
  return std::make_unique<GgmlOperations>(shape, weights, kv, backend);
}

}  // namespace millrace::engine
