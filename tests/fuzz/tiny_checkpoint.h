#pragma once

#include <format>
#include <string>
#include <utility>
#include <vector>

#include "model/metadata.h"
#include "target.h"

namespace millrace::fuzz {

using Files = std::vector<std::pair<std::string, std::string>>;

inline std::string tiny_safetensors() {
  const std::pair<const char*, std::vector<int>> tensors[] = {
      {"embed_tokens", {260, 2}},
      {"norm", {2}},
      {"layers.0.input_layernorm", {2}},
      {"layers.0.post_attention_layernorm", {2}},
      {"layers.0.self_attn.q_proj", {2, 2}},
      {"layers.0.self_attn.k_proj", {2, 2}},
      {"layers.0.self_attn.v_proj", {2, 2}},
      {"layers.0.self_attn.o_proj", {2, 2}},
      {"layers.0.mlp.gate_proj", {1, 2}},
      {"layers.0.mlp.up_proj", {1, 2}},
      {"layers.0.mlp.down_proj", {2, 1}},
  };
  std::string header = R"({"__metadata__":{})";
  int end = 0;
  for (const auto& [name, dims] : tensors) {
    const bool matrix = dims.size() == 2;
    const int begin = std::exchange(end, end + 2 * dims[0] * (matrix ? dims[1] : 1));
    header += std::format(R"(,"model.{}.weight":{{"dtype":"BF16","shape":[{}{}],"data_offsets":[{},{}]}})",
                          name, dims[0], matrix ? std::format(",{}", dims[1]) : "", begin, end);
  }
  std::string bytes;
  model::append_text(bytes, header + '}');
  return bytes + std::string(end, '\0');
}

// The files of a one-layer Llama, with its tokenizer in both forms.
inline Files tiny_checkpoint() {
  std::string vocabulary = R"("a":256,"b":257,"ab":258)";
  std::string sentencepiece = "\x12\x02\x18\x02";  // The trainer's model type: BPE.
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary += std::format(R"(,"<0x{:02X}>":{})", byte, byte);
    sentencepiece += std::format("\n\x08\n\x06<0x{:02X}>", byte);
  }
  return {
      {"config.json", R"({"model_type":"llama","num_hidden_layers":1,"hidden_size":2,"num_attention_heads":1,
          "intermediate_size":1,"vocab_size":260,"tie_word_embeddings":true,"eos_token_id":[259],
          "rope_scaling":{"rope_type":"llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4}})"},
      {"model.safetensors", tiny_safetensors()},
      {"tokenizer_config.json",
       R"({"eos_token":"</s>","added_tokens_decoder":{"259":{"content":"</s>"}},"chat_template":
          "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"})"},
      {"tokenizer.model", sentencepiece},
      {"tokenizer.json", R"({"added_tokens":[{"id":259,"content":"</s>","special":true}],
          "pre_tokenizer":{"type":"Metaspace","replacement":"\u2581"},
          "model":{"type":"BPE","merges":[["a","b"]],"vocab":{)" +
                             vocabulary + "}}}"},
  };
}

inline fs::path save_checkpoint(const Files& files) {
  fs::path folder;
  for (const auto& [name, bytes] : files) folder = scratch_file("checkpoint/" + name, bytes).parent_path();
  return folder;
}

}  // namespace millrace::fuzz
