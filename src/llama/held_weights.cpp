#include "llama/held_weights.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/units.h"
#include "llama/memory_kinds.h"
#include "llama/runtime.h"

namespace millrace::llama {
namespace {

constexpr std::size_t kReadBytes = 256 * 1024;
constexpr std::size_t kUploadBytes = 64 * kReadBytes;

// A weight that this stage holds, with its layout and the kind of memory that it goes to.
struct Held {
  // kRepacked is ggml's own repacking, which must be given a tensor whole.
  enum class Layout { kRepacked, kPlain, kTuned };

  ggml_tensor* tensor;
  const std::string* name;
  WeightUse use;
  Layout layout = Layout::kPlain;
  ggml_backend_buffer_type_t type = nullptr;
  std::size_t bytes = 0;
};

ggml_backend_dev_t cpu() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

bool spans_gpus(ggml_backend_buffer_type_t type) {
  ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
  return device != nullptr && ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_META;
}

bool multiplies_in(ggml_backend_buffer_type_t type, const Held& held) {
  const ggml_context_ptr scratch(ggml_init({4 * ggml_tensor_overhead(), nullptr, true}));
  ggml_context* arena = scratch.get();
  const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(type, 0));
  ggml_tensor* matrix = ggml_dup_tensor(arena, held.tensor);
  matrix->buffer = empty.get();
  const auto input = [&](std::int64_t second, std::int64_t third) {
    return ggml_new_tensor_4d(arena, GGML_TYPE_F32, matrix->ne[0], second, third, matrix->ne[3]);
  };
  ggml_tensor* product = held.use.experts ? ggml_mul_mat_id(arena, matrix, input(1, 64),
                                                            ggml_new_tensor_2d(arena, GGML_TYPE_I32, 1, 64))
                                          : ggml_mul_mat(arena, matrix, input(64, matrix->ne[2]));
  return ggml_backend_dev_supports_op(cpu(), product);
}

void place_on_cpu(Held& held, const GraphRewriter* rewriter) {
  held.type = ggml_backend_dev_buffer_type(lazy_host_device());
  if (held.use.multiplied_share == 0 || held.use.viewed || held.use.otherwise) return;
  if (rewriter != nullptr && (ggml_is_matrix(held.tensor) || !held.use.looked_up))
    held.bytes = rewriter->packed_bytes(*held.tensor);
  if (held.bytes > 0) {
    held.layout = Held::Layout::kTuned;
    return;
  }
  if (held.use.looked_up) return;  // Repacking a tied head would take a second copy for the embedding.
  const auto extras =
      backend_function<ggml_backend_dev_get_extra_bufts_t>(cpu(), "ggml_backend_dev_get_extra_bufts");
  for (auto* type = extras(cpu()); *type != nullptr; ++type) {
    if (!multiplies_in(*type, held)) continue;
    held.layout = Held::Layout::kRepacked;
    held.type = *type;
    return;
  }
}

bool looks_up(ggml_backend_dev_t gpu, ggml_tensor* table) {
  const ggml_context_ptr scratch(ggml_init({2 * ggml_tensor_overhead(), nullptr, true}));
  return ggml_is_matrix(table) &&
         ggml_backend_dev_supports_op(
             gpu, ggml_get_rows(scratch.get(), table, ggml_new_tensor_1d(scratch.get(), GGML_TYPE_I32, 1)));
}

void place_beside_gpu(Held& held, int layer, const Settings& settings) {
  held.type = ggml_backend_buffer_get_type(held.tensor->buffer);  // llama.cpp's choice.
  if (settings.gpus.size() > 1) return;
  ggml_backend_dev_t gpu = settings.gpus[0];
  // llama.cpp would leave the embedding in main memory, and the host would look up and send every token's
  // row.
  if (held.use.looked_up && looks_up(gpu, held.tensor)) held.type = ggml_backend_dev_buffer_type(gpu);
  // The name matches the experts' biases too, so those go to main memory with their experts.
  if (held.name->find("_exps.") == std::string::npos ||
      layer < settings.layers.end - settings.host_expert_layers || layer >= settings.layers.end) {
    return;
  }
  if (settings.rewriter != nullptr && held.use.experts && !held.use.viewed && !held.use.otherwise)
    held.bytes = settings.rewriter->packed_bytes(*held.tensor);
  if (held.bytes > 0) held.layout = Held::Layout::kTuned;
  // ggml sends plain experts to the GPU as they lie, which is faster from pinned memory.
  held.type = held.bytes > 0 ? nullptr : ggml_backend_dev_host_buffer_type(gpu);
  if (held.type == nullptr) held.type = ggml_backend_dev_buffer_type(lazy_host_device());
}

// Chooses the weights to hold, in order of first use, so that reading ahead past one matrix fetches the next.
std::vector<Held> choose(const WeightlessModel& model, const GraphTraits& traits, const WeightUses& uses,
                         const Settings& settings) {
  std::vector<Held> all;
  for (const auto& [name, tensor] : model.model().tensors_by_name) {
    const Weight& weight = traits.weights.at(name);
    const auto use = uses.find(tensor);
    const bool spare = settings.layers.contains(weight.layer) || (!weight.used && !weight.users.empty());
    if (use == uses.end() && !spare) continue;
    Held& held = all.emplace_back(tensor, &name, use == uses.end() ? WeightUse{} : use->second);
    !settings.gpus.empty() ? place_beside_gpu(held, weight.layer, settings)
                           : place_on_cpu(held, settings.rewriter);
    held.bytes = GGML_PAD(std::max(held.bytes, ggml_backend_buft_get_alloc_size(held.type, tensor)),
                          ggml_backend_buft_get_alignment(held.type));
  }
  std::ranges::stable_sort(all, {}, [](const Held& held) { return held.use.first; });
  return all;
}

// Beside a GPU, llama.cpp has a tied embedding twice, since it would keep one in main memory. This removes
// each such twin, and returns it with the tensor whose memory it can share.
std::vector<std::pair<ggml_tensor*, ggml_tensor*>> take_twins(std::vector<Held>& all) {
  std::vector<std::pair<ggml_tensor*, ggml_tensor*>> twins;
  std::map<std::pair<std::string_view, ggml_backend_buffer_type_t>, ggml_tensor*> originals;
  std::erase_if(all, [&](const Held& held) {
    const auto [original, is_new] = originals.try_emplace({*held.name, held.type}, held.tensor);
    if (!is_new) twins.emplace_back(held.tensor, original->second);
    return !is_new;
  });
  return twins;
}

ggml_backend_buffer_ptr allocate(std::span<const Held* const> group, std::size_t bytes) {
  ggml_backend_buffer_type_t type = group[0]->type;
  std::vector<ggml_tensor*> tensors;
  for (const Held* held : group) tensors.emplace_back(held->tensor)->buffer = nullptr;
  // Over several GPUs, ggml places each one's part of every tensor.
  const bool is_shared = spans_gpus(type);
  ggml_backend_buffer_ptr buffer(
      is_shared ? ggml_backend_buft_alloc_buffer_n(type, tensors.data(), static_cast<int>(tensors.size()))
                : ggml_backend_buft_alloc_buffer(type, bytes));
  if (!buffer)
    throw Error("{} has no room for {} of weights", ggml_backend_buft_name(type), format_bytes(bytes));
  ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
  if (is_shared) return buffer;
  auto* next = static_cast<char*>(ggml_backend_buffer_get_base(buffer.get()));
  if (group[0]->layout == Held::Layout::kRepacked) prefer_huge_pages(next, bytes);
  for (const Held* held : group) {
    if (ggml_backend_tensor_alloc(buffer.get(), held->tensor, next) != GGML_STATUS_SUCCESS)
      throw Error("{} cannot hold {}", ggml_backend_buft_name(type), *held->name);
    next += held->bytes;
  }
  return buffer;
}

void fill(const Held& held, const GraphRewriter* rewriter, const ReadWeight& read) {
  ggml_tensor* tensor = held.tensor;
  const std::size_t bytes = ggml_nbytes(tensor);
  const std::size_t row_bytes = tensor->nb[1];
  std::size_t step = held.layout == Held::Layout::kRepacked || spans_gpus(held.type) ? bytes : kUploadBytes;
  if (held.layout == Held::Layout::kTuned) {
    step = (kReadBytes / row_bytes + 1) * row_bytes;
  } else if (ggml_backend_buft_is_host(held.type)) {
    return read(*held.name, 0, {static_cast<char*>(tensor->data), bytes});
  }
  std::vector<char> buffer(std::min(step, bytes));
  for (std::size_t offset = 0; offset < bytes; offset += step) {
    const auto piece = std::span(buffer).first(std::min(step, bytes - offset));
    read(*held.name, offset, piece);
    if (held.layout == Held::Layout::kTuned) {
      rewriter->pack(*tensor, static_cast<std::int64_t>(offset / row_bytes), piece);
    } else {
      ggml_backend_tensor_set(tensor, piece.data(), offset, piece.size());
    }
  }
}

}  // namespace

std::vector<ggml_backend_buffer_ptr> load_weights(const WeightlessModel& model, const GraphTraits& traits,
                                                  const WeightUses& uses, const Settings& settings,
                                                  const ReadWeight& read) {
  std::vector<Held> all = choose(model, traits, uses, settings);
  const std::vector<std::pair<ggml_tensor*, ggml_tensor*>> twins = take_twins(all);
  std::map<ggml_backend_buffer_type_t, std::vector<const Held*>> by_type;
  for (const Held& held : all) by_type[held.type].push_back(&held);
  std::vector<ggml_backend_buffer_ptr> buffers;
  for (const auto& [type, group] : by_type) {
    for (auto begin = group.begin(), end = begin; begin != group.end(); begin = end) {
      std::size_t bytes = (*end++)->bytes;
      while (end != group.end() && bytes + (*end)->bytes <= ggml_backend_buft_get_max_size(type))
        bytes += (*end++)->bytes;
      buffers.push_back(allocate({begin, end}, bytes));
    }
  }

  for (const auto& [twin, original] : twins) {
    twin->buffer = original->buffer;
    twin->data = original->data;
  }

  // Repacked weights are filled first, so that the largest temporary copies are made while the least is
  // resident.
  std::ranges::stable_sort(all, std::greater{}, [](const Held& held) {
    return held.layout == Held::Layout::kRepacked ? held.bytes : 0;
  });
  for (const Held& held : all) fill(held, settings.rewriter, read);

  llama_model& whole = model.model();
  if (const ggml_tensor* scale = whole.per_layer_tok_embd_s; scale != nullptr && scale->data != nullptr)
    ggml_backend_tensor_get(scale, &whole.per_layer_tok_embd_scale, 0, sizeof(float));
  return buffers;
}

}  // namespace millrace::llama
