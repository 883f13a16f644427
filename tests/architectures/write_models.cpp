// Usage: write_models FOLDER [--quantized] [NAME...]
// Writes the models of llama.cpp's test-llama-archs as FOLDER/NAME.gguf, where NAME is such as gpt-oss-moe.
// They are made deeper, so that there is more to cut, and their norms are near 1: near 0, they would all but
// hide attention. NAME+heads has enough heads for a group, and NAME+mtp an MTP layer.
#include <sys/wait.h>
#include <unistd.h>

#include <set>
#include <span>

#include "llama/runtime.h"

// Only its descriptions of the models are used. The compiler drops the rest, which would need llama.cpp's
// tools.
#define main static __attribute__((unused)) unused_main
#include "test-llama-archs.cpp"  // NOLINT(bugprone-suspicious-include)
#undef main
#include "llama-model.h"

namespace {

constexpr float kDeviation = 0.1F;

void add_heads(llm_arch arch, kv_writer& writer) {
  const bool is_mla = arch == LLM_ARCH_DEEPSEEK2;
  const std::pair<llm_kv, std::uint32_t> sizes[] = {{LLM_KV_EMBEDDING_LENGTH, 256},
                                                    {LLM_KV_ATTENTION_HEAD_COUNT, 8},
                                                    {LLM_KV_ATTENTION_HEAD_COUNT_KV, is_mla ? 1 : 4},
                                                    {LLM_KV_FEED_FORWARD_LENGTH, 768},
                                                    {LLM_KV_EXPERT_FEED_FORWARD_LENGTH, 768},
                                                    {LLM_KV_SSM_INNER_SIZE, 1024},
                                                    {LLM_KV_SSM_TIME_STEP_RANK, 8},
                                                    {LLM_KV_SSM_GROUP_COUNT, 4}};
  for (const auto& [key, size] : sizes) writer.add_kv(key, size);
  writer.add_kv(LLM_KV_ROPE_DIMENSION_SECTIONS, std::vector<std::uint32_t>{8, 4, 4, 0});
}

gguf_context_ptr keys_for(llm_arch arch, bool experts, std::string_view variant) {
  const std::set fixed_depth{LLM_ARCH_DEEPSEEK4,    LLM_ARCH_MISTRAL_LARGE4, LLM_ARCH_LIMITE,
                             LLM_ARCH_MAION_CODER,  LLM_ARCH_LFM3,           LLM_ARCH_METIS16,
                             LLM_ARCH_INKLING2_LOOP};
  gguf_context_ptr keys = get_gguf_ctx(arch, experts, fixed_depth.contains(arch) ? 0 : 6);
  kv_writer writer(arch, keys.get());
  // These compute no window, so the context would stop at it.
  if (std::set{LLM_ARCH_EXAONE4, LLM_ARCH_APERTUS, LLM_ARCH_BITNET, LLM_ARCH_SENSENOVA_U1}.contains(arch))
    writer.add_kv(LLM_KV_ATTENTION_SLIDING_WINDOW, std::uint32_t{256});
  writer.add_kv(LLM_KV_ATTENTION_INDEXER_TOP_K, std::uint32_t{8});  // So that it really selects.
  if (arch != LLM_ARCH_INKLING2_LOOP) writer.add_kv(LLM_KV_ATTN_RES_BLOCK_SIZE, std::uint32_t{2});
  if (arch == LLM_ARCH_GLM_DSA || arch == LLM_ARCH_GLM5_NEXT)
    writer.add_kv(LLM_KV_ATTENTION_INDEXER_TYPES, std::vector<std::uint32_t>{1, 1, 1, 0, 1, 0});
  if (variant == "+heads") add_heads(arch, writer);
  if (variant == "+mtp") {
    writer.add_kv(LLM_KV_NEXTN_PREDICT_LAYERS, std::uint32_t{1});
    writer.add_kv(LLM_KV_ATTENTION_SLIDING_WINDOW, std::uint32_t{256});
  }
  return keys;
}

bool should_be_near_one(llm_arch arch, const std::string& name) {
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  // These scale their scores by this norm alone. Near 1 it would make attention chaotic.
  if (has("attn_q_norm") && (arch == LLM_ARCH_GEMMA4 || arch == LLM_ARCH_GEMMA3N)) return false;
  return (has("scale") || has("norm")) && !name.ends_with("bias");
}

bool write_model(llm_arch arch, bool experts, std::string_view variant, const std::string& path) {
  tensor_data_params fill{1, kDeviation};
  const gguf_context_ptr keys = keys_for(arch, experts, variant);
  llama_model_params params = llama_model_default_params();
  std::array<ggml_backend_dev_t, 1> no_gpus{};
  params.devices = no_gpus.data();
  params.load_mtp = variant == "+mtp";
  const llama_model_ptr model(llama_model_init_from_user(keys.get(), set_tensor_data, &fill, params));
  if (!model) return false;
  for (const auto& [name, tensor] : model->tensors_by_name) {
    if (!should_be_near_one(arch, name) || tensor->type != GGML_TYPE_F32) continue;
    for (float& value : std::span(static_cast<float*>(tensor->data), ggml_nelements(tensor))) value += 1;
  }
  // llama.cpp would leave the MTP layer out of the keys that have a value for each layer.
  if (llama_arch_supports_save(arch) && !params.load_mtp) {
    llama_model_save_to_file(model.get(), path.c_str());
    return true;
  }
  const gguf_context_ptr file(gguf_init_empty());
  gguf_set_kv(file.get(), keys.get());
  for (const auto& [name, tensor] : model->tensors_by_name) {
    if (gguf_find_tensor(file.get(), tensor->name) < 0) gguf_add_tensor(file.get(), tensor);
  }
  return gguf_write_to_file(file.get(), path.c_str(), false);
}

bool quantize(const std::string& path) {
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = LLAMA_FTYPE_MOSTLY_Q4_0;
  params.nthread = 1;
  const std::string draft = path + ".draft";
  return llama_model_quantize(path.c_str(), draft.c_str(), &params) == 0 &&
         std::rename(draft.c_str(), path.c_str()) == 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  millrace::llama::start();
  init_normal_pool(1, kDeviation);
  std::set<std::string> wanted(argv + 2, argv + argc);
  const bool quantized = wanted.erase("--quantized") > 0;
  const std::set drafters{LLM_ARCH_EAGLE3, LLM_ARCH_DFLASH, LLM_ARCH_GEMMA4_ASSISTANT};
  int failures = 0;
  for (const llm_arch arch : llama_arch_all()) {
    for (const bool experts : {false, true}) {
      const std::string name = llama_arch_name(arch) + std::string(experts ? "-moe" : "-dense");
      if (drafters.contains(arch) || (experts ? !moe_implemented(arch) : moe_mandatory(arch))) continue;
      if (!arch_supported(arch) && arch != LLM_ARCH_RWKV6) continue;
      for (const std::string_view variant : {"", "+heads", "+mtp"}) {
        const std::string whole = name + std::string(variant);
        if (wanted.empty() ? !variant.empty() : !wanted.contains(whole)) continue;
        const std::string path = std::string(argv[1]) + '/' + whole + ".gguf";
        if (fork() == 0)
          _exit(write_model(arch, experts, variant, path) && (!quantized || quantize(path)) ? 0 : 1);
        int status = 0;
        wait(&status);
        if (status == 0) continue;
        std::fprintf(stderr, "error: cannot write %s\n", whole.c_str());
        ++failures;
      }
    }
  }
  return failures == 0 ? 0 : 1;
}
