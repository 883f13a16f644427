#include "import/bert.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "import/safetensors.h"
#include "import/sentence_modules.h"
#include "import/wordpiece.h"
#include "model/config.h"

namespace millrace::import {
namespace {

using model::Config;

// Writes keys that say what sentence-transformers would do to a text before the encoder, and to the encoder's
// outputs.
void write_passage_keys(const fs::path& folder, const SentenceModules& modules, int positions,
                        model::Metadata& keys) {
  const Config tokenizer = Config::if_present(folder / "tokenizer_config.json");
  // A tokenizer with no limit gives 1e30.
  const double own_limit = std::min<double>(positions, tokenizer.number("model_max_length", positions));
  keys.set_integer("bert.pooling_type", static_cast<int>(modules.pooling));
  keys.set_integer(
      "millrace.embedding.context",
      std::min(positions, modules.longest_passage.value_or(static_cast<int>(std::max(own_limit, 0.0)))));
  keys.set_flag("millrace.embedding.cuts_start", tokenizer.text("truncation_side", "right") == "left");
  keys.set_flag("millrace.embedding.keeps_length", modules.keeps_length);
  keys.set_text("millrace.embedding.prompt", modules.prompt);
  if (modules.dimensions) keys.set_integer("millrace.embedding.dimensions", *modules.dimensions);
}

class BertTensors {
 public:
  BertTensors(const fs::path& folder, model::Quantization quantization, Conversion& conversion)
      : folder_(folder), type_(type_of(quantization)), conversion_(conversion) {
    for (const fs::path& file : weight_files(folder)) {
      for (StoredTensor& tensor : read_safetensors(file)) {
        std::string name = tensor.name.substr(tensor.name.starts_with("bert.") ? 5 : 0);
        if (name.ends_with(".gamma")) name.replace(name.size() - 5, 5, "weight");
        if (name.ends_with(".beta")) name.replace(name.size() - 4, 4, "bias");
        stored_[name] = std::move(tensor);
      }
    }
  }

  void add_table(const std::string& from, const std::string& to, int rows, int columns, bool exact) {
    add(from + ".weight", to + ".weight", {rows, columns}, exact);
  }
  void add_linear(const std::string& from, const std::string& to, int rows, int columns, bool exact = false) {
    add_table(from, to, rows, columns, exact);
    add(from + ".bias", to + ".bias", {rows}, true);
  }
  void add_norm(const std::string& from, const std::string& to, int width) {
    for (const char* part : {".weight", ".bias"}) add(from + ".LayerNorm" + part, to + part, {width}, true);
  }

 private:
  void add(const std::string& from, const std::string& to, const std::vector<std::int64_t>& dims,
           bool exact) {
    const auto found = stored_.find(from);
    if (found == stored_.end()) throw InputError("{}: the tensor {} is missing", folder_.string(), from);
    if (found->second.dims != dims || !found->second.holds_floats())
      throw InputError("{}: the tensor {} is not the floats of the size that config.json implies",
                       folder_.string(), from);
    const bool fills_blocks = dims.back() % model::weight_type_info(type_)->block_values == 0;
    conversion_.tensors.push_back(model::make_tensor(to, exact || !fills_blocks ? model::kF32 : type_,
                                                     {dims.back(), dims.size() > 1 ? dims[0] : 1, 1, 1}));
    conversion_.sources.emplace_back(ValueSource(std::bind_front(&StoredTensor::read, found->second)));
  }

  const fs::path& folder_;
  int type_;
  Conversion& conversion_;
  std::map<std::string, StoredTensor> stored_;
};

}  // namespace

bool is_bert(const fs::path& folder) {
  return Config::if_present(folder / "config.json").text("model_type", "") == "bert";
}

std::vector<std::string> bert_side_files(const fs::path& folder) {
  std::vector<std::string> files = sentence_module_files(folder);
  files.insert(files.begin(), {"config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt",
                               "added_tokens.json", "special_tokens_map.json"});
  return files;
}

Conversion convert_bert(const fs::path& folder, const std::string& name, model::Quantization quantization) {
  const Config config(folder / "config.json");
  const auto size = [&](const char* key, int most) {
    const int value = config.integer(key);
    if (value < 1 || value > most) config.refuse(key, std::format("must be from 1 to {}", most));
    return value;
  };
  if (!config.text("hidden_act", "gelu").starts_with("gelu")) config.refuse("hidden_act", "must be a GELU");
  if (config.text("position_embedding_type", "absolute") != "absolute")
    config.refuse("position_embedding_type", "must be absolute");
  if (config.flag("is_decoder", false)) config.refuse("is_decoder", "must be false");
  if (!config.is_empty("auto_map"))
    config.refuse("auto_map",
                  "names the model's own Python code, which is not run; use a GGUF of this model");
  const int width = size("hidden_size", 1 << 16);
  const int inner = size("intermediate_size", 1 << 18);
  const int layers = size("num_hidden_layers", 512);
  const int positions = size("max_position_embeddings", 1 << 20);
  const int types = size("type_vocab_size", 256);
  const int words = size("vocab_size", 1 << 22);
  const SentenceModules modules = read_sentence_modules(folder, config);

  Conversion conversion{model::Metadata(folder.string())};
  model::Metadata& keys = conversion.metadata;
  keys.set_text("general.architecture", "bert");
  keys.set_text("general.name", name);
  keys.set_integer("bert.block_count", layers);
  keys.set_integer("bert.context_length", positions);
  keys.set_integer("bert.embedding_length", width);
  keys.set_integer("bert.feed_forward_length", inner);
  keys.set_integer("bert.attention.head_count", size("num_attention_heads", width));
  keys.set_number("bert.attention.layer_norm_epsilon",
                  static_cast<float>(config.number("layer_norm_eps", 1e-12)));
  keys.set_flag("bert.attention.causal", false);
  keys.set_integer("tokenizer.ggml.token_type_count", types);
  write_passage_keys(folder, modules, positions, keys);
  write_wordpiece(folder, words, modules.lowers_case, keys);

  BertTensors tensors(folder, quantization, conversion);
  tensors.add_table("embeddings.word_embeddings", "token_embd", words, width, false);
  tensors.add_table("embeddings.position_embeddings", "position_embd", positions, width, true);
  tensors.add_table("embeddings.token_type_embeddings", "token_types", types, width, true);
  tensors.add_norm("embeddings", "token_embd_norm", width);
  for (int layer = 0; layer < layers; ++layer) {
    const std::string from = std::format("encoder.layer.{}.", layer);
    const std::string to = std::format("blk.{}.", layer);
    for (const std::string part : {"query", "key", "value"})
      tensors.add_linear(std::format("{}attention.self.{}", from, part), to + "attn_" + part[0], width,
                         width);
    tensors.add_linear(from + "attention.output.dense", to + "attn_output", width, width);
    tensors.add_norm(from + "attention.output", to + "attn_output_norm", width);
    tensors.add_linear(from + "intermediate.dense", to + "ffn_up", inner, width);
    tensors.add_linear(from + "output.dense", to + "ffn_down", width, inner);
    tensors.add_norm(from + "output", to + "layer_output_norm", width);
  }
  if (modules.pooling == SentenceModules::Pooling::kRank) {
    if (config.section("id2label").keys().size() != 1)
      config.refuse("id2label", "must have one label, for a reranker");
    tensors.add_linear("pooler.dense", "cls", width, width, true);
    tensors.add_linear("classifier", "cls.output", 1, width, true);
  }
  return conversion;
}

}  // namespace millrace::import
