#include "model/llama_style.h"

namespace millrace::model {

// Qwen3 with a mixture of experts. In module names, # stands for an expert's number.
Family qwen3moe_family() {
  Family family = llama_style("qwen3moe", {{"self_attn.q_norm", "attn_q_norm"},
                                           {"self_attn.k_norm", "attn_k_norm"},
                                           {"mlp.gate", "ffn_gate_inp"},
                                           {"mlp.experts.#.gate_proj", "ffn_gate_exps"},
                                           {"mlp.experts.#.up_proj", "ffn_up_exps"},
                                           {"mlp.experts.#.down_proj", "ffn_down_exps"},
                                           {"mlp.experts.gate_up_proj", "ffn_gate_up_exps"},
                                           {"mlp.experts.down_proj", "ffn_down_exps"}});
  family.architectures = {"Qwen3MoeForCausalLM"};
  family.model_types = {"qwen3_moe"};
  family.read_config = [](const Config& config, Hyperparameters& model) {
    read_llama_config(config, model);
    model.experts = config.integer(config.has("num_local_experts") ? "num_local_experts" : "num_experts");
    model.active_experts = config.integer("num_experts_per_tok");
    model.expert_feed_forward = config.integer("moe_intermediate_size");
    model.normalize_experts = config.flag("norm_topk_prob", false);
  };
  return family;
}

}  // namespace millrace::model
