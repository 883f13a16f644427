#include "model/llama_style.h"

namespace millrace::model {

// Llama with a norm on each head's Q and K.
Family qwen3_family() {
  Family family =
      llama_style("qwen3", {{"self_attn.q_norm", "attn_q_norm"}, {"self_attn.k_norm", "attn_k_norm"}});
  family.architectures = {"Qwen3ForCausalLM"};
  family.model_types = {"qwen3"};
  return family;
}

}  // namespace millrace::model
