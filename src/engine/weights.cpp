#include "engine/weights.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "engine/cpu/packing.h"

namespace millrace::engine {
namespace {

constexpr std::uint64_t kReadBytes = 256 * 1024;
constexpr std::size_t kTensorsPerLayer = 32;

ggml_type type_of(const model::Tensor& tensor) { return static_cast<ggml_type>(tensor.type); }

void look_up(const Table& table, int row, std::span<float> out) {
  const std::size_t row_bytes = ggml_row_size(table.type, out.size());
  thread_local std::vector<std::byte> unpacked;
  if (table.packed != nullptr) {
    unpacked.resize(row_bytes);
    cpu::unpack_row(*table.packed, row, unpacked.data());
  }
  const std::byte* bytes = table.packed != nullptr ? unpacked.data() : table.rows + row * row_bytes;
  if (table.type == GGML_TYPE_F32) {
    std::memcpy(out.data(), bytes, row_bytes);
  } else {
    ggml_get_type_traits(table.type)->to_float(bytes, out.data(), out.size());
  }
}

}  // namespace

// Describes every tensor first, then takes the memory at once, then fills it a piece at a time.
class WeightLoader {
 public:
  WeightLoader(Weights& weights, const WeightSource& source, const Backend& backend,
               std::uint64_t spare_bytes)
      : weights_(weights), source_(source), backend_(backend), spare_bytes_(spare_bytes) {}

  void load(LayerRange range) {
    buffer_types_.push_back(ggml_backend_dev_buffer_type(backend_.device()));
    if (backend_.is_cpu()) {
      const auto extras = backend_function<ggml_backend_dev_get_extra_bufts_t>(
          backend_.device(), "ggml_backend_dev_get_extra_bufts");
      for (auto* type = extras(backend_.device()); *type != nullptr; ++type) buffer_types_.push_back(*type);
    }
    while (weights_.contexts_.size() < buffer_types_.size()) {
      weights_.contexts_.push_back(make_context((range.size() + 1) * kTensorsPerLayer));
    }

    weights_.layers.resize(range.size());
    for (int i = 0; i < range.size(); ++i)
      describe_layer(weights_.layers[i], std::format("blk.{}.", range.begin + i));
    describe_ends(range);

    for (std::size_t i = 0; i < buffer_types_.size(); ++i) {
      auto buffer = backend_.allocate(weights_.contexts_[i].get(), "weights", buffer_types_[i]);
      if (buffer) ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
      weights_.buffers_.push_back(std::move(buffer));
    }
    weights_.host_.emplace(host_bytes_);
    for (const auto& fill : fills_) fill();
  }

 private:
  using Sources = std::vector<const model::Tensor*>;

  void describe_layer(LayerWeights& layer, const std::string& prefix) {
    const model::Shape& shape = source_.shape;
    layer.attention_norm = norm(prefix + "attn_norm", true);
    if (has(prefix + "attn_qkv")) {
      matrices(layer.query_key_value, {prefix + "attn_qkv"});
      const int kv_rows = shape.kv_heads * shape.head_size;
      layer.query_key_value[0].output_rows = {shape.heads * shape.head_size, kv_rows, kv_rows};
    } else {
      matrices(layer.query_key_value, {prefix + "attn_q", prefix + "attn_k", prefix + "attn_v"});
    }
    layer.query_norm = norm(prefix + "attn_q_norm", false);
    layer.key_norm = norm(prefix + "attn_k_norm", false);
    matrices(layer.attention_output, {prefix + "attn_output"});
    layer.feed_forward_norm = norm(prefix + "ffn_norm", true);
    if (has(prefix + "ffn_gate_inp")) {
      matrices(layer.router, {prefix + "ffn_gate_inp"});
      layer.expert_gate = multiplier(required(prefix + "ffn_gate_exps"));
      layer.expert_up = multiplier(required(prefix + "ffn_up_exps"));
      layer.expert_down = multiplier(required(prefix + "ffn_down_exps"));
      return;
    }
    if (shape.family->traits.activation == model::Activation::kGatedSilu) {
      matrices(layer.gate_up, {prefix + "ffn_gate", prefix + "ffn_up"});
    } else {
      matrices(layer.gate_up, {prefix + "ffn_up"});
    }
    matrices(layer.down, {prefix + "ffn_down"});
  }

  void describe_ends(LayerRange range) {
    const model::Shape& shape = source_.shape;
    const bool last = range.end == shape.layers;
    const bool shared = last && range.begin == 0 && shape.tied_head && backend_.is_cpu();
    if (last) {
      weights_.head_norm = norm("output_norm", true);
      if (shared) spare_bytes_ = 0;  // Rows cannot be looked up in what ggml has repacked.
      matrices(weights_.head, {shape.tied_head ? "token_embd" : "output"});
    }
    if (range.begin != 0) return;
    if (shared) {
      fills_.emplace_back([this] {
        const Matrix& head = weights_.head[0];
        const auto* rows = head.plain != nullptr ? static_cast<const std::byte*>(head.plain->data) : nullptr;
        weights_.tokens_ = {type_of(required("token_embd")), rows, rows == nullptr ? &head.packed : nullptr};
      });
    } else {
      table(weights_.tokens_, required("token_embd"));
    }
    if (shape.family->traits.positions == model::Positions::kLearned) {
      table(weights_.positions_.emplace(), required("position_embd"));
    }
  }

  [[nodiscard]] bool has(const std::string& module) const {
    return source_.find(module + ".weight") != nullptr;
  }

  [[nodiscard]] const model::Tensor& required(const std::string& module) const {
    const model::Tensor* tensor = source_.find(module + ".weight");
    if (tensor == nullptr) throw InputError("the model's files lack the tensor {}.weight", module);
    return *tensor;
  }

  std::size_t reserve_host(std::size_t bytes) {
    return std::exchange(host_bytes_, host_bytes_ + (bytes + 63) / 64 * 64);
  }

  template <typename Use>
  void read_in_pieces(const model::Tensor& tensor, std::uint64_t piece_bytes, const Use& use) const {
    std::vector<char> piece(std::min(piece_bytes, tensor.bytes));
    for (std::uint64_t offset = 0; offset < tensor.bytes; offset += piece_bytes) {
      const auto part = std::span(piece).first(std::min(piece_bytes, tensor.bytes - offset));
      source_.read(tensor, offset, part);
      use(offset, std::as_bytes(part));
    }
  }

  void table(Table& table, const model::Tensor& tensor) {
    fills_.emplace_back([this, &table, &tensor, offset = reserve_host(tensor.bytes)] {
      std::byte* rows = weights_.host_->data() + offset;
      source_.read(tensor, 0, {reinterpret_cast<char*>(rows), tensor.bytes});
      table = {type_of(tensor), rows};
    });
  }

  // A ggml tensor in buffer_types_[place]. Any but the first repacks, and must be given the tensor whole.
  ggml_tensor* plain(const model::Tensor& tensor, std::size_t place = 0) {
    ggml_tensor* made =
        ggml_new_tensor(weights_.contexts_[place].get(), type_of(tensor), 4, tensor.dims.data());
    const std::uint64_t piece_bytes = place != 0          ? tensor.bytes
                                      : backend_.is_cpu() ? kReadBytes
                                                          : 64 * kReadBytes;
    fills_.emplace_back([this, made, &tensor, piece_bytes] {
      read_in_pieces(tensor, piece_bytes, [&](std::uint64_t offset, std::span<const std::byte> bytes) {
        ggml_backend_tensor_set(made, bytes.data(), offset, bytes.size());
      });
    });
    return made;
  }

  NormWeights norm(const std::string& module, bool needed) {
    if (!needed && !has(module)) return {};
    const model::Tensor* bias = source_.find(module + ".bias");
    return {plain(required(module)), bias != nullptr ? plain(*bias) : nullptr};
  }

  [[nodiscard]] bool multiplies_in(ggml_backend_buffer_type_t type, const model::Tensor& tensor) const {
    const ggml_context_ptr scratch = make_context(4);
    ggml_context* context = scratch.get();
    const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(type, 0));
    ggml_tensor* matrix = ggml_new_tensor(context, type_of(tensor), 4, tensor.dims.data());
    matrix->buffer = empty.get();
    const auto input = [&](int second, int third) {
      return ggml_new_tensor_3d(context, GGML_TYPE_F32, tensor.dims[0], second, third);
    };
    ggml_tensor* product = tensor.dims[2] == 1
                               ? ggml_mul_mat(context, matrix, input(64, 1))
                               : ggml_mul_mat_id(context, matrix, input(1, 64),
                                                 ggml_new_tensor_2d(context, GGML_TYPE_I32, 1, 64));
    return ggml_backend_dev_supports_op(backend_.device(), product);
  }

  // A matrix for ggml to multiply, repacked if ggml has a faster layout for it.
  ggml_tensor* multiplier(const model::Tensor& tensor) {
    for (std::size_t place = 1; place < buffer_types_.size() && tensor.bytes <= spare_bytes_; ++place) {
      if (multiplies_in(buffer_types_[place], tensor)) return plain(tensor, place);
    }
    return plain(tensor);
  }

  [[nodiscard]] std::optional<cpu::PackedMatrix> packed_layout(const model::Tensor& tensor) const {
    if (backend_.kernels() == nullptr || backend_.kernels()->multiply == nullptr) return std::nullopt;
    return cpu::packed_layout(type_of(tensor), tensor.dims[1], tensor.dims[0]);
  }

  // Matrices with one input. Neighbours of one type that our kernels take are stacked.
  void matrices(std::vector<Matrix>& made, const std::vector<std::string>& modules) {
    made.reserve(modules.size());  // The fills keep references.
    for (std::size_t next = 0; next < modules.size();) {
      Matrix& matrix = made.emplace_back();
      const model::Tensor& first = required(modules[next]);
      const auto layout = packed_layout(first);
      Sources stacked;
      Sources biases;
      int rows = 0;
      do {
        stacked.push_back(&required(modules[next]));
        biases.push_back(source_.find(modules[next] + ".bias"));
        rows += matrix.output_rows.emplace_back(stacked.back()->dims[1]);
        ++next;
      } while (next < modules.size() && layout && required(modules[next]).type == first.type);

      if (layout) {
        matrix.packed = *layout;
        matrix.packed.rows = rows;
        matrix.kernels = backend_.kernels();
        pack(matrix.packed, stacked);
      } else {
        matrix.plain = multiplier(first);
      }
      if (std::ranges::count(biases, nullptr) < std::ssize(biases))
        matrix.bias = stacked_bias(stacked, biases, rows);
    }
  }

  void pack(cpu::PackedMatrix& matrix, const Sources& stacked) {
    const std::size_t start = reserve_host(cpu::panels_of(matrix) * matrix.panel_bytes);
    fills_.emplace_back([this, &matrix, stacked, start] {
      std::byte* packed = weights_.host_->data() + start;
      matrix.data = packed;
      const std::size_t row_bytes = matrix.panel_bytes / cpu::kPanelRows;
      int row = 0;
      for (const model::Tensor* tensor : stacked) {
        read_in_pieces(*tensor, (kReadBytes / row_bytes + 1) * row_bytes,
                       [&](auto, std::span<const std::byte> bytes) {
                         for (std::size_t i = 0; i < bytes.size(); i += row_bytes)
                           cpu::pack_row(matrix, packed, row++, &bytes[i]);
                       });
      }
    });
  }

  ggml_tensor* stacked_bias(const Sources& stacked, const Sources& biases, int rows) {
    ggml_tensor* made = ggml_new_tensor_1d(weights_.contexts_[0].get(), GGML_TYPE_F32, rows);
    fills_.emplace_back([this, made, stacked, biases] {
      std::vector<char> bytes(ggml_nbytes(made));
      std::size_t offset = 0;
      for (std::size_t i = 0; i < stacked.size(); ++i) {
        const auto part = std::span(bytes).subspan(offset, stacked[i]->dims[1] * sizeof(float));
        if (biases[i] != nullptr) source_.read(*biases[i], 0, part);
        offset += part.size();
      }
      ggml_backend_tensor_set(made, bytes.data(), 0, bytes.size());
    });
    return made;
  }

  Weights& weights_;
  const WeightSource& source_;
  const Backend& backend_;
  std::uint64_t spare_bytes_;
  std::vector<ggml_backend_buffer_type_t> buffer_types_;
  std::size_t host_bytes_ = 0;
  std::vector<std::function<void()>> fills_;
};

Weights::Weights(const WeightSource& source, LayerRange range, const Backend& backend,
                 std::uint64_t spare_bytes) {
  WeightLoader(*this, source, backend, spare_bytes).load(range);
}

void Weights::embed(Token token, int position, std::span<float> out) const {
  look_up(tokens_, token, out);
  if (!positions_) return;
  thread_local std::vector<float> added;
  added.resize(out.size());
  look_up(*positions_, position, added);
  std::ranges::transform(out, added, out.begin(), std::plus{});
}

}  // namespace millrace::engine
