#include "import/bert.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "import/safetensors.h"
#include "import/vocabulary.h"
#include "model/config.h"

namespace millrace::import {
namespace {

using model::Config;

// As llama_pooling_type.
enum class Pooling { kMean = 1, kFirst, kLast, kRank };

Pooling pooling_of(const fs::path& folder, const Config& config) {
  if (std::ranges::count(config.texts("architectures"), "BertForSequenceClassification") > 0)
    return Pooling::kRank;
  if (fs::exists(folder / "2_Dense" / "config.json"))
    throw InputError("{}: a Dense module after the pooling is not supported", folder.string());
  const Config module = Config::if_present(folder / "1_Pooling" / "config.json");
  const std::map<std::string, Pooling> known = {{"mean", Pooling::kMean},
                                                {"mean_tokens", Pooling::kMean},
                                                {"cls", Pooling::kFirst},
                                                {"cls_token", Pooling::kFirst},
                                                {"lasttoken", Pooling::kLast}};
  constexpr std::string_view kPrefix = "pooling_mode_";
  std::vector<std::string> modes = module.texts("pooling_mode");
  for (const std::string& key : module.keys()) {
    if (key.starts_with(kPrefix) && module.flag(key, false)) modes.push_back(key.substr(kPrefix.size()));
  }
  if (modes.empty()) return Pooling::kMean;  // sentence-transformers' own default.
  if (modes.size() > 1 || !known.contains(modes[0]))
    module.refuse("pooling_mode", "must be one of the mean, the first token and the last token");
  return known.at(modes[0]);
}

// llama.cpp marks the start of a word, where WordPiece marks the rest.
void write_wordpiece(const fs::path& folder, int size, model::Metadata& metadata) {
  const Config tokenizer = Config::if_present(folder / "tokenizer.json");
  const Config settings = Config::if_present(folder / "tokenizer_config.json");
  std::map<std::string, int> ids;
  if (tokenizer.has("model")) {
    if (tokenizer.section("model").text("type", "WordPiece") != "WordPiece")
      tokenizer.refuse("model.type", "must be WordPiece; for any other, use a GGUF of this model");
    const Config vocabulary = tokenizer.section("model").section("vocab");
    for (const std::string& word : vocabulary.keys()) ids[word] = vocabulary.integer(word);
  } else {
    const std::string text = read_text(folder / "vocab.txt");
    int id = 0;
    for (const std::string_view word : split(text, '\n')) {
      if (!word.empty()) ids[std::string(word)] = id;
      ++id;
    }
  }
  std::vector<std::string> tokens(size);
  std::vector<std::int32_t> types(size, static_cast<int>(TokenType::kUnused));
  for (int id = 0; id < size; ++id) tokens[id] = std::format("[PAD{}]", id);
  for (const auto& [word, id] : ids) {
    if (id < 0 || id >= size)
      throw InputError("{}: the token '{}' is beyond vocab_size", folder.string(), printable(word));
    tokens[id] = word.starts_with("##") ? word.substr(2) : "\u2581" + word;
    types[id] = static_cast<int>(TokenType::kNormal);
  }
  for (const auto& [key, word] : {std::pair{"bos", "[CLS]"},
                                  {"seperator", "[SEP]"},
                                  {"unknown", "[UNK]"},
                                  {"padding", "[PAD]"},
                                  {"mask", "[MASK]"}}) {
    if (!ids.contains(word)) throw InputError("{}: the vocabulary lacks {}", folder.string(), word);
    tokens[ids[word]] = word;
    types[ids[word]] = static_cast<int>(TokenType::kControl);
    metadata.set_integer(std::format("tokenizer.ggml.{}_token_id", key), ids[word]);
  }
  const bool lowercase =
      settings.flag("do_lower_case", tokenizer.section("normalizer").flag("lowercase", true));
  metadata.set_text("tokenizer.ggml.model", "bert");
  metadata.set_texts("tokenizer.ggml.tokens", tokens);
  metadata.set_integers("tokenizer.ggml.token_type", types);
  metadata.set_flag("tokenizer.ggml.normalizer.lowercase", lowercase);
  metadata.set_flag("tokenizer.ggml.normalizer.strip_accents", settings.flag("strip_accents", lowercase));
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

const std::vector<std::string>& bert_side_files() {
  static const std::vector<std::string> kFiles = {
      "config.json",           "tokenizer.json",      "tokenizer_config.json",    "vocab.txt",
      "1_Pooling/config.json", "2_Dense/config.json", "sentence_bert_config.json"};
  return kFiles;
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
  const int width = size("hidden_size", 1 << 16);
  const int inner = size("intermediate_size", 1 << 18);
  const int layers = size("num_hidden_layers", 512);
  const int positions = size("max_position_embeddings", 1 << 20);
  const int types = size("type_vocab_size", 256);
  const int words = size("vocab_size", 1 << 22);
  const Pooling pooling = pooling_of(folder, config);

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
  keys.set_integer("bert.pooling_type", static_cast<int>(pooling));
  keys.set_integer("tokenizer.ggml.token_type_count", types);
  // It was trained on no longer passages.
  keys.set_integer(
      "millrace.embedding.context",
      std::min(
          positions,
          Config::if_present(folder / "sentence_bert_config.json").integer("max_seq_length", positions)));
  write_wordpiece(folder, words, keys);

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
  if (pooling == Pooling::kRank) {
    if (config.section("id2label").keys().size() != 1)
      config.refuse("id2label", "must have one label, for a reranker");
    tensors.add_linear("pooler.dense", "cls", width, width, true);
    tensors.add_linear("classifier", "cls.output", 1, width, true);
  }
  return conversion;
}

}  // namespace millrace::import
