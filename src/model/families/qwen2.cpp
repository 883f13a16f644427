#include "model/llama_style.h"

namespace millrace::model {

// Qwen 1.5 to 2.5: Llama with biases on Q, K and V.
Family qwen2_family() {
  Family family = llama_style("qwen2");
  family.architectures = {"Qwen2ForCausalLM"};
  family.model_types = {"qwen2"};
  return family;
}

}  // namespace millrace::model
