#include "model/llama_style.h"

namespace millrace::model {

// Llama 1 to 3, Mistral, SmolLM and their kin.
Family llama_family() {
  Family family = llama_style("llama");
  family.architectures = {"LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM"};
  family.model_types = {"llama", "mistral"};
  family.interleaves_rope = true;
  return family;
}

}  // namespace millrace::model
