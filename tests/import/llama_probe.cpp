// What llama.cpp itself makes of a GGUF: llama_probe MODEL TEXT... prints a line of token ids for each text,
// then the logits that follow the last text.
#include <llama-cpp.h>

#include <cstdio>
#include <cstring>
#include <vector>

#include "llama/runtime.h"

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  millrace::llama::start();
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  llama_model_params on_cpu = llama_model_default_params();
  on_cpu.n_gpu_layers = 0;
  llama_model* model = llama_model_load_from_file(argv[1], on_cpu);
  if (model == nullptr) return 1;
  const llama_vocab* vocabulary = llama_model_get_vocab(model);

  std::vector<llama_token> tokens;
  for (int i = 2; i < argc; ++i) {
    tokens.resize(512);
    tokens.resize(llama_tokenize(vocabulary, argv[i], static_cast<int>(std::strlen(argv[i])), tokens.data(),
                                 512, true, true));
    for (const llama_token token : tokens) std::printf("%d ", token);
    std::puts("");
  }

  llama_context_params exact = llama_context_default_params();
  exact.n_threads = exact.n_threads_batch = 1;
  exact.type_k = exact.type_v = GGML_TYPE_F32;
  exact.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, exact);
  if (context == nullptr) return 1;
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  for (llama_pos position = 0; position < std::ssize(tokens); ++position) {
    llama_batch_ext_add_token(batch.get(), 0, tokens[position]);
    llama_batch_ext_set_pos(batch.get(), position, &position);
    llama_batch_ext_set_output_logits(batch.get(), position, position + 1 == std::ssize(tokens));
  }
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) return 1;
  const float* logits = llama_get_logits_ith(context, -1);
  for (int i = 0; i < llama_vocab_n_tokens(vocabulary); ++i) std::printf("%.7g ", logits[i]);
  std::puts("");
  llama_free(context);
  llama_model_free(model);
}
