#include "llama/tensor_split.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.h"

namespace millrace::llama {
namespace {

// The architectures that a group may split, which are those whose groups the tests compare with a single
// worker. In any other, a norm across heads or a slope for each head could give wrong text without any error.
const std::set<std::string_view> kDivisible{"deepseek2", "gemma3",    "glm4moe",  "gpt-oss",   "granite",
                                            "llama",     "mistral3",  "phi3",     "qwen2",     "qwen3",
                                            "qwen35",    "qwen35moe", "qwen3moe", "qwen3next", "smollm3"};

// The tensors that every member holds whole, since they work on whole rows of activations or alike on every
// head.
const std::set<std::string_view> kHeldWhole{"attn_norm",    "attn_kv_a_mqa",     "attn_kv_a_norm",
                                            "attn_q_a",     "attn_q_a_norm",     "exp_probs_b",
                                            "ffn_gate_inp", "ffn_norm",          "ffn_gate_inp_shexp",
                                            "output_norm",  "post_ffw_norm",     "post_attention_norm",
                                            "rope_freqs",   "rope_factors_long", "rope_factors_short",
                                            "cls",          "ssm_norm"};

// The number of units in which `length` columns are shared out. A unit is a whole block of any type, where
// there are enough such blocks to share out finely.
int column_units(std::int64_t length) {
  constexpr std::int64_t kLargestBlock = 256;
  const bool in_blocks = length % kLargestBlock == 0 && length >= 8 * kLargestBlock;
  return static_cast<int>(length / (in_blocks ? kLargestBlock : std::gcd<std::int64_t>(length, 32)));
}

class SplitFinder {
 public:
  SplitFinder(const llama_model& model, TensorSplit& tensor_split)
      : model_(model), sizes_(model.hparams), tensor_split_(tensor_split) {
    tensor_split.whole_kv = sizes_.is_mla();
    for (std::uint32_t layer = 0; layer < sizes_.n_layer(); ++layer) {
      if (sizes_.is_recr(layer)) {
        count_delta_units(*model.layers[layer].ssm_out);
        continue;
      }
      const auto units =
          static_cast<int>(tensor_split.whole_kv ? sizes_.n_head(layer) : sizes_.n_head_kv(layer));
      if (units == 0 || sizes_.n_head(layer) % units != 0 ||
          (tensor_split.attention_units != 0 && tensor_split.attention_units != units))
        throw Error("its layers differ in their heads");
      tensor_split.attention_units = units;
    }
    if (sizes_.use_alibi) throw Error("each of its heads has a slope of its own");
  }

  void describe(const std::string& name, const ggml_tensor& tensor, Weight& weight) const {
    const std::size_t start = weight.layer < 0 ? 0 : name.find('.', name.find('.') + 1) + 1;
    const std::size_t dot = std::min(name.size(), name.find('.', start));
    const std::string role = name.substr(start, dot - start);
    const std::string ending = name.substr(dot);
    const bool is_bias = ending == ".bias";
    if (kHeldWhole.contains(role)) return;
    if (ending.ends_with("scale") &&
        ggml_nelements(&tensor) == (role.ends_with("_exps") ? sizes_.n_expert : 1))
      return;
    if (is_bias && (role == "attn_output" || role == "ffn_down")) return;
    if ((role == "attn_q_norm" || role == "attn_k_norm") &&
        ggml_nelements(&tensor) == sizes_.n_embd_head_k(weight.layer))
      return;
    weight.leader_only = is_bias && role == "ffn_down_exps";
    if (weight.leader_only) return;
    if (is_bias || ending == ".weight" || ending.empty())
      weight.split = split(role, tensor, is_bias ? 0 : 1, weight.layer);
    const auto divides = [&](std::int64_t length) { return length > 0 && length % weight.split->units == 0; };
    if (!weight.split || !std::ranges::all_of(weight.split->segments, divides))
      throw Error("there is no rule for dividing its tensor {}", name);
  }

 private:
  // The output matrix has several segments in each row, so no block of it may straddle two members.
  void count_delta_units(const ggml_tensor& output) {
    const std::int64_t block = ggml_blck_size(output.type);
    const std::int64_t heads = block / std::gcd<std::int64_t>(block, sizes_.ssm_d_state);
    const auto units = static_cast<int>(sizes_.ssm_n_group % heads == 0 ? sizes_.ssm_n_group / heads : 1);
    tensor_split_.delta_units = std::gcd(tensor_split_.delta_units, units);
  }

  // `rows` is the axis of the tensor's outputs.
  [[nodiscard]] std::optional<Split> split(const std::string& role, const ggml_tensor& tensor, int rows,
                                           int layer) const {
    if (role == "token_embd" || role == "output")
      return Split{rows, column_units(tensor.ne[rows]), {tensor.ne[rows]}};
    if (layer < 0) return std::nullopt;
    if (role.starts_with("ffn_")) return feed_forward(role, tensor, rows, layer);
    return sizes_.is_recr(layer) ? delta_net(role, tensor) : attention(role, tensor, rows, layer);
  }

  [[nodiscard]] std::optional<Split> feed_forward(const std::string& role, const ggml_tensor& tensor,
                                                  int rows, int layer) const {
    const llama_layer& own = model_.layers[layer];
    const ggml_tensor* down = role.ends_with("_exps")    ? own.ffn_down_exps
                              : role.ends_with("_shexp") ? own.ffn_down_shexp
                                                         : own.ffn_down;
    if (down == nullptr) return std::nullopt;
    const std::int64_t columns = down->ne[0];
    if (&tensor == down) return Split{0, column_units(columns), {columns}};
    if ((!role.starts_with("ffn_gate") && !role.starts_with("ffn_up")) || tensor.ne[rows] % columns != 0)
      return std::nullopt;
    return Split{rows, column_units(columns), std::vector(tensor.ne[rows] / columns, columns)};
  }

  [[nodiscard]] std::optional<Split> attention(const std::string& role, const ggml_tensor& tensor, int rows,
                                               int layer) const {
    const auto along = [&](int axis) {
      return Split{axis, tensor_split_.attention_units, {tensor.ne[axis]}};
    };
    if (role == "attn_output" || role == "attn_sinks") return along(0);
    if (role == "attn_k_b" || role == "attn_v_b") return along(2);
    if (role == "attn_q" || role == "attn_k" || role == "attn_v" || role == "attn_q_b" || role == "attn_kv_b")
      return along(rows);
    if (role != "attn_qkv") return std::nullopt;
    const std::int64_t keys = sizes_.n_embd_k_gqa(layer);
    const std::int64_t values = sizes_.n_embd_v_gqa(layer);
    return Split{rows, tensor_split_.attention_units, {tensor.ne[rows] - keys - values, keys, values}};
  }

  [[nodiscard]] std::optional<Split> delta_net(const std::string& role, const ggml_tensor& tensor) const {
    const bool has_keys = role == "attn_qkv" || role == "ssm_conv1d";
    const bool by_rows = has_keys || role == "attn_gate" || role == "ssm_alpha" || role == "ssm_beta" ||
                         role == "ssm_ba" || role == "ssm_in";
    if (!by_rows && role != "ssm_out" && role != "ssm_dt" && role != "ssm_a") return std::nullopt;
    Split split{by_rows ? 1 : 0, tensor_split_.delta_units};
    const std::int64_t keys = std::int64_t{sizes_.ssm_d_state} * sizes_.ssm_n_group;
    if (has_keys) split.segments = {keys, keys};
    // Qwen3-Next keeps a key head's value heads together. Qwen3.5 lists the first of each, then the second.
    const std::int64_t rounds =
        model_.arch == LLM_ARCH_QWEN3NEXT ? 1 : sizes_.ssm_dt_rank / sizes_.ssm_n_group;
    split.segments.insert(split.segments.end(), rounds,
                          (tensor.ne[split.axis] - (has_keys ? 2 * keys : 0)) / rounds);
    return split;
  }

  const llama_model& model_;
  const llama_hparams& sizes_;
  TensorSplit& tensor_split_;
};

}  // namespace

void describe_tensor_split(const llama_model& model, GraphTraits& traits) {
  try {
    if (!kDivisible.contains(traits.architecture))
      throw Error("groups cannot divide the {} architecture", traits.architecture);
    const SplitFinder finder(model, traits.tensor_split);
    int& most = traits.tensor_split.most_members = kMaxGroupMembers;
    for (const auto& [name, tensor] : model.tensors_by_name) {
      Weight& weight = traits.weights.at(name);
      if (!weight.used || weight.mtp_only) continue;
      finder.describe(name, *tensor, weight);
      if (weight.split) most = std::min(most, weight.split->units);
    }
    if (most < 2) throw Error("it has too few heads to share out");
  } catch (const Error& error) {
    traits.tensor_split = {.obstacle = error.what()};
  }
}

Shards shrink_to_share(llama_model& model, const GraphTraits& traits, const GroupShare& share) {
  const auto shrink = [&](std::uint32_t& count, int units) {
    if (units > 0) count = static_cast<std::uint32_t>(count * share.of(units).size() / units);
  };
  llama_hparams& sizes = model.hparams;
  const TensorSplit& tensor_split = traits.tensor_split;
  for (std::uint32_t layer = 0; layer < sizes.n_layer(); ++layer) {
    shrink(sizes.n_head_arr[layer], tensor_split.attention_units);
    if (!tensor_split.whole_kv) shrink(sizes.n_head_kv_arr[layer], tensor_split.attention_units);
  }
  for (std::uint32_t* count : {&sizes.ssm_n_group, &sizes.ssm_dt_rank, &sizes.ssm_d_inner})
    shrink(*count, tensor_split.delta_units);

  Shards shards;
  for (const auto& [name, tensor] : model.tensors_by_name) {
    const std::optional<Split>& split = traits.weights.at(name).split;
    if (!split) continue;
    const Shard shard = shard_of(*split, share, ggml_blck_size(tensor->type));
    tensor->ne[split->axis] = shard.size();
    tensor->nb[1] = ggml_row_size(tensor->type, tensor->ne[0]);
    for (const int axis : {2, 3}) tensor->nb[axis] = tensor->nb[axis - 1] * tensor->ne[axis - 1];
    shards[tensor] = {&*split, shard};
  }
  return shards;
}

}  // namespace millrace::llama
