#include "llama/embedder.h"

#include <array>

#include "base/error.h"
#include "llama-cpp.h"
#include "llama-model.h"
#include "llama/runtime.h"

namespace millrace::llama {
namespace {

// Flash attention is used only for contexts longer than this, where it pays. It rounds values to 16 bits,
// which some models' values overflow.
constexpr int kLongestExactAttention = 512;

void add_row(const ggml_tensor* table, int row, float factor, std::span<float> sum) {
  std::vector<char> stored(table->nb[1]);
  ggml_backend_tensor_get(table, stored.data(), row * table->nb[1], stored.size());
  std::vector<float> values(sum.size());
  if (table->type == GGML_TYPE_F32) {
    std::memcpy(values.data(), stored.data(), stored.size());
  } else {
    ggml_get_type_traits(table->type)->to_float(stored.data(), values.data(), std::ssize(values));
  }
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * values[i];
}

}  // namespace

struct Embedder::Parts {
  Settings settings;
  llama_model_ptr model;
  llama_context_ptr context;
};

Embedder::Embedder(const std::filesystem::path& gguf, const Settings& settings)
    : parts_(std::make_unique<Parts>(settings)) {
  start();
  take_logged_error();
  std::array<ggml_backend_dev_t, 2> devices{settings.gpu};
  llama_model_params model_params = llama_model_default_params();
  model_params.devices = devices.data();
  model_params.load_mode = LLAMA_LOAD_MODE_NONE;  // Mapped weights would change with the file.
  model_params.progress_callback = [](float, void*) { return true; };
  parts_->model.reset(llama_model_load_from_file(gguf.c_str(), model_params));
  if (!parts_->model)
    throw InputError("{}: llama.cpp cannot load it: {}", gguf.string(), take_logged_error());
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = params.n_ubatch = settings.context;
  params.n_threads = params.n_threads_batch = settings.threads;
  params.embeddings = true;
  if (settings.context <= kLongestExactAttention) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  if (settings.ranks) params.pooling_type = LLAMA_POOLING_TYPE_RANK;
  parts_->context.reset(llama_init_from_model(parts_->model.get(), params));
  if (!parts_->context)
    throw InputError("{}: llama.cpp cannot run it: {}", gguf.string(), take_logged_error());
}

Embedder::~Embedder() = default;

int Embedder::width() const {
  return parts_->settings.ranks ? 1 : llama_model_n_embd_out(parts_->model.get());
}

std::vector<float> Embedder::run(std::span<const Token> tokens, int second) {
  const llama_model& model = *parts_->model;
  llama_context* context = parts_->context.get();
  const auto unknown = [&](Token token) {
    return token < 0 || std::cmp_greater_equal(token, model.vocab.n_tokens());
  };
  if (tokens.empty() || std::ssize(tokens) > parts_->settings.context || std::ranges::any_of(tokens, unknown))
    throw Error("a passage is empty or too long, or has a token that the model lacks");

  // llama.cpp gives every token the first type. BERT was trained with the second for a pair's second text, so
  // such a pair is given as embeddings, with the difference added.
  const bool has_types = second > 0 && model.type_embd != nullptr && model.type_embd->ne[1] > 1;
  const std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext*)> batch(llama_batch_ext_init(context),
                                                                           llama_batch_ext_free);
  const std::size_t hidden = model.hparams.n_embd;
  std::vector<float> rows(has_types ? tokens.size() * hidden : 0);
  for (int i = 0; i < std::ssize(tokens); ++i) {
    int index = 0;
    if (has_types) {
      const std::span<float> row = std::span(rows).subspan(i * hidden, hidden);
      add_row(model.tok_embd, tokens[i], 1, row);
      for (int type = 0; i >= second && type < 2; ++type)
        add_row(model.type_embd, type, type == 0 ? -1 : 1, row);
      index = llama_batch_ext_add_embd(batch.get(), 0, {row.data(), 1, hidden});
    } else {
      index = llama_batch_ext_add_token(batch.get(), 0, tokens[i]);
    }
    const std::array<llama_pos, GGML_MROPE_SECTIONS> position{i, i, i, 0};
    if (index < 0 || !llama_batch_ext_set_pos(batch.get(), index, position.data()) ||
        !llama_batch_ext_set_output_embd(batch.get(), index, true)) {
      throw Error("llama.cpp refused a passage: {}", take_logged_error());
    }
  }
  if (llama_memory_t memory = llama_get_memory(context)) llama_memory_clear(memory, false);
  const float* values = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0
                            ? llama_get_embeddings_seq(context, 0)
                            : nullptr;
  if (values == nullptr) throw Error("llama.cpp could not run a passage: {}", take_logged_error());
  return {values, values + width()};
}

int examine_embedder(const std::filesystem::path& gguf, bool ranks) {
  const Embedder::Settings settings{.ranks = ranks, .context = 4};
  require_survival(gguf.string(), [&] { Embedder(gguf, settings).run(std::array<Token, 2>{}, 1); });
  return Embedder(gguf, settings).width();
}

}  // namespace millrace::llama
