#include "llama/weightless_model.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "llama-model-loader.h"
#include "llama/runtime.h"

namespace millrace::llama {
namespace {

constexpr int kCellPadding = 256;
constexpr int kRoomForEdits = 3;  // A graph has room for this many times the nodes that llama.cpp allows for.

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// llama.cpp's loader insists on a file that is as long as the tensors need. This one is the header and then a
// hole.
File sparse_file(const Outline& outline) {
  File file(std::tmpfile(), std::fclose);
  if (!file || std::fwrite(outline.header.data(), outline.header.size(), 1, file.get()) != 1 ||
      std::fseek(file.get(), 0, SEEK_SET) != 0 ||
      ftruncate(fileno(file.get()), static_cast<off_t>(outline.file_bytes)) != 0) {
    throw Error("cannot write a temporary file to examine {}: {}", outline.file, std::strerror(errno));
  }
  return file;
}

llama_model_ptr load(llama_model_loader& loader, const Outline& outline, const Placement& placement) {
  llama_model_params params = llama_model_default_params();
  params.load_mode = LLAMA_LOAD_MODE_NONE;
  params.no_alloc = true;
  params.use_extra_bufts = false;
  std::vector<float> shares = placement.shares;
  shares.resize(llama_max_devices());
  params.tensor_split = shares.data();
  if (placement.shares_layers) params.split_mode = LLAMA_SPLIT_MODE_TENSOR;
  llama_model_ptr model(llama_model_create(loader, params));
  for (ggml_backend_dev_t device : placement.devices) model->devices.push_back({false, device});
  if (std::vector<ggml_backend_dev_t> gpus = placement.devices; placement.shares_layers) {
    model->get_split_state_ud = {gpus.size(), model.get()};
    model->devices = {
        {true, ggml_backend_meta_device(gpus.data(), gpus.size(), llama_meta_device_get_split_state,
                                        &model->get_split_state_ud)}};
  }
  model->load_hparams(loader);

  // Without a tokenizer the vocabulary's size comes from this key, in which some models count padding too.
  const std::string key = loader.llm_kv(LLM_KV_VOCAB_SIZE);
  loader.kv_overrides[key] = {.tag = LLAMA_KV_OVERRIDE_TYPE_INT, .val_i64 = outline.vocabulary};
  model->load_vocab(loader);
  loader.kv_overrides.erase(key);

  model->load_stats(loader);
  if (!model->load_tensors(loader)) throw std::runtime_error(take_logged_error());
  return model;
}

// Whether the architecture is one whose MTP layer the tests run. Any other's MTP layer is not loaded.
bool runs_mtp(llm_arch architecture) {
  return architecture == LLM_ARCH_QWEN35 || architecture == LLM_ARCH_QWEN35MOE ||
         architecture == LLM_ARCH_QWEN3NEXT || architecture == LLM_ARCH_DEEPSEEK2 ||
         architecture == LLM_ARCH_GLM4_MOE;
}

int layer_in(std::string_view name) {
  int layer = -1;
  if (name.starts_with("blk.")) std::from_chars(name.data() + 4, name.data() + name.size(), layer);
  return layer;
}

}  // namespace

llama_model_ptr load_without_weights(const Outline& outline, const Placement& placement, bool any_tensors) {
  start();
  const File file = sparse_file(outline);
  take_logged_error();
  try {
    const gguf_context_ptr keys(any_tensors ? gguf_init_from_file_ptr(file.get(), {.no_alloc = true})
                                            : nullptr);
    std::vector<std::string> no_splits;
    llama_model_loader loader(keys.get(), nullptr, nullptr, "", no_splits, keys ? nullptr : file.get(),
                              LLAMA_LOAD_MODE_NONE, false, true, false, nullptr, nullptr);
    loader.load_mtp = !any_tensors && runs_mtp(loader.get_arch());
    return load(loader, outline, placement);
  } catch (const std::exception& error) {
    const std::string detail = take_logged_error();
    throw InputError("{}: llama.cpp {} cannot load it: {}{}", outline.file, version(),
                     printable(error.what()), detail.empty() ? "" : std::format(" ({})", printable(detail)));
  }
}

WeightlessModel::WeightlessModel(const Outline& outline, const std::vector<ggml_backend_dev_t>& gpus,
                                 ggml_type kv_type, bool flash_attention)
    : model_(load_without_weights(outline, {.devices = gpus, .shares_layers = gpus.size() > 1})),
      kv_type_(kv_type) {
  const auto refuse_unless = [&](bool generates) {
    if (generates) return;
    throw InputError("{}: a {} model does not generate text token by token", outline.file,
                     model_->arch_name());
  };
  refuse_unless(model_->hparams.causal_attn && !llama_model_has_encoder(model_.get()) &&
                !llama_model_is_diffusion(model_.get()) && layers() > 0);
  for (const auto& [name, tensor] : model_->tensors_by_name) {
    const int layer = layer_in(name);
    weight_layers_[tensor] = layer < layers() ? layer : -1;
  }
  static_cast<llama_model_base&>(*model_).load_tensors_hadamard();

  // Settings that the file states, and that llama.cpp reads for only some architectures.
  const auto stated = [&](const char* key, const char* fallback) {
    const auto found = model_->gguf_kv.find(std::format("{}.{}", model_->arch_name(), key));
    return found == model_->gguf_kv.end() ? fallback : found->second;
  };
  // A file that llama.cpp has saved states every key, the gating function too, whether or not it applies.
  scales_experts_ = model_->arch != LLM_ARCH_QWEN3MOE || stated("expert_weights_norm", "true") == "true" ||
                    !stated("expert_gating_func", "").empty();
  llama_context_params params = llama_context_default_params();
  params.yarn_beta_fast = std::stof(stated("rope.scaling.yarn_beta_fast", "-1"));
  params.yarn_beta_slow = std::stof(stated("rope.scaling.yarn_beta_slow", "-1"));

  // The smallest context will do to learn which fused operators the device has.
  params.n_ctx = kCellPadding;
  params.n_batch = params.n_ubatch = 32;
  params.n_seq_max = 1;
  params.kv_unified = true;
  params.pooling_type = LLAMA_POOLING_TYPE_NONE;
  params.type_k = params.type_v = kv_type;
  params.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_AUTO : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  context_.reset(llama_init_from_model(model_.get(), params));
  if (!context_) {
    throw InputError("{}: llama.cpp {} cannot run it with {} KV: {}", outline.file, version(),
                     ggml_type_name(kv_type), printable(take_logged_error()));
  }
  refuse_unless(context_->get_memory() != nullptr && context_->graph_has_logits);
}

bool WeightlessModel::has_mtp() const {
  const llama_hparams& sizes = model_->hparams;
  if (!runs_mtp(model_->arch) || sizes.n_layer_nextn != 1 ||
      model_->layers[layers()].nextn.eh_proj == nullptr)
    return false;
  return model_->arch != LLM_ARCH_DEEPSEEK2 ||
         (sizes.is_mla() && sizes.n_lora_q > 0 && sizes.f_attn_temp_scale == 0);
}

void WeightlessModel::feed_mtp(int rows, ggml_backend_buffer_type_t memory) {
  context_->cparams.embeddings_nextn = true;
  mtp_arena_.reset(ggml_init({ggml_tensor_overhead(), nullptr, true}));
  mtp_states_ = ggml_new_tensor_2d(mtp_arena_.get(), GGML_TYPE_F32, model_->hparams.n_embd_out(), rows + 1);
  mtp_buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(mtp_arena_.get(), memory));
  if (!mtp_buffer_) throw Error("{} has no room for the MTP layer's states", ggml_backend_buft_name(memory));
}

void WeightlessModel::join(Group& group, const GraphTraits& traits) {
  group_ = &group;
  shards_ = shrink_to_share(*model_, traits, group.share());
}

std::optional<int> WeightlessModel::layer_of(const ggml_tensor* weight) const {
  const auto found = weight_layers_.find(weight);
  return found == weight_layers_.end() ? std::nullopt : std::optional(found->second);
}

llama_memory_ptr WeightlessModel::make_cache(CacheShape shape, const llama_model* placed) const {
  llama_cparams settings = context_->get_cparams();
  settings.n_ctx = settings.n_ctx_seq = GGML_PAD(shape.cells, kCellPadding);
  settings.n_seq_max = shape.sequences;
  settings.n_batch = settings.n_ubatch = shape.batch_tokens;
  const llama_memory_params params{
      .type_k = kv_type_,
      .type_v = kv_type_,
      .swa_full = false,
      .ctx_type = shape.mtp ? LLAMA_CONTEXT_TYPE_MTP : LLAMA_CONTEXT_TYPE_DEFAULT,
      .no_alloc = placed == nullptr};
  return llama_memory_ptr((placed != nullptr ? *placed : *model_).create_memory(params, settings));
}

void WeightlessModel::configure(CacheShape shape, int context) {
  llama_cparams& settings = context_->cparams;
  settings.n_ctx = GGML_PAD(shape.cells, kCellPadding);
  // The context chooses between a model's sets of RoPE factors, so all stages must agree on it.
  settings.n_ctx_seq = context;
  settings.n_seq_max = shape.sequences;
  settings.n_batch = settings.n_ubatch = shape.batch_tokens;
  settings.n_outputs_max = settings.n_outputs_max_per_seq = shape.batch_tokens;
}

std::unique_ptr<llm_graph_result> WeightlessModel::build(const llama_ubatch& batch,
                                                         const llama_memory_context_i& cache, bool mtp,
                                                         int added) const {
  // A shard that includes some of its neighbours' columns hides them while the graph is built.
  // add_all_reduces() pads the matmul's input afterwards.
  const auto widen = [&](int sign) {
    for (const auto& [tensor, held] : shards_)
      tensor->ne[0] += sign * (held.second.before + held.second.after);
  };
  auto graph = std::make_unique<llm_graph_result>(kRoomForEdits * context_->graph_max_nodes() + added);
  // The graph's builder tells this scheduler where some nodes must run.
  ggml_backend_sched_reset(context_->get_sched());
  widen(-1);
  const std::shared_ptr<void> restore(nullptr, [&](void*) { widen(1); });
  model_->build_graph(parameters(*graph, batch, cache, mtp));
  return graph;
}

llm_graph_params WeightlessModel::parameters(llm_graph_result& graph, const llama_ubatch& batch,
                                             const llama_memory_context_i& cache, bool mtp) const {
  llm_graph_params params = context_->graph_params(&graph, batch, &cache,
                                                   mtp ? LLM_GRAPH_TYPE_DECODER_MTP : LLM_GRAPH_TYPE_DEFAULT);
  params.n_outputs = std::count(batch.output, batch.output + batch.n_tokens, 1);
  params.h_nextn_dev = params.h_nextn_src = mtp_states_;
  // Any rows will do to tell the graph that it reads its states from there.
  if (mtp && mtp_states_ != nullptr) batch.data->embd_state_row.resize(batch.n_tokens);
  // llama.cpp's own callback names tensors, which takes time, and spreads norms over several devices.
  params.cb = [scales = scales_experts_](const llama_ubatch&, ggml_tensor* tensor, const char* name, int) {
    if (scales || std::string_view(name) != "ffn_moe_weights_norm") return;
    // The node divided the experts' weights by their sum, and now only copies them.
    tensor->op = GGML_OP_CONT;
    tensor->src[1] = nullptr;
  };
  return params;
}

WeightlessModel::Sample WeightlessModel::sample(llama_memory_i& cache, int sequences, int tokens,
                                                bool mtp) const {
  Sample sample{std::make_unique<llama_batch_allocr>(model_->hparams.n_pos_per_embd()), cache.init_full()};
  const llama_ubatch batch = sample.batches->ubatch_reserve(tokens, sequences);
  for (int i = 0; i < sequences * tokens; ++i) {
    batch.n_seq_id[i] = 1;
    batch.seq_id[i] = &batch.seq_id_unq[i / tokens];
    batch.output[i] = i % tokens == 0 ? 1 : 0;
  }
  sample.graph = build(batch, *sample.cache, mtp);
  return sample;
}

}  // namespace millrace::llama
