#include "import/wordpiece.h"

#include <map>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "import/vocabulary.h"
#include "model/config.h"

namespace millrace::import {
namespace {

using model::Config;

// Whether transformers builds the tokenizer from tokenizer_config.json, and takes only the vocabulary from
// tokenizer.json. Otherwise it runs that file as it is.
bool is_built_from_settings(const Config& settings) {
  std::string name = settings.text("tokenizer_class", "BertTokenizer");
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  const std::set<std::string> berts = {"BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"};
  if (!berts.contains(name) && name != "PreTrainedTokenizer" && name != "TokenizersBackend")
    settings.refuse("tokenizer_class", "must be BertTokenizer; for any other, use a GGUF of this model");
  return berts.contains(name);
}

void require_berts_steps(const Config& tokenizer) {
  const Config model = tokenizer.section("model");
  if (model.text("type", "WordPiece") != "WordPiece")
    model.refuse("type", "must be WordPiece; for any other, use a GGUF of this model");
  if (model.text("continuing_subword_prefix", "##") != "##")
    model.refuse("continuing_subword_prefix", "must be ##");
  if (model.integer("max_input_chars_per_word", 100) != 100)
    model.refuse("max_input_chars_per_word", "must be 100");
  for (const auto& [step, type] :
       {std::pair{"normalizer", "BertNormalizer"}, {"pre_tokenizer", "BertPreTokenizer"}}) {
    if (tokenizer.section(step).text("type", "") != type)
      tokenizer.refuse(step, std::format("must be a {}", type));
  }
  if (!tokenizer.section("normalizer").flag("clean_text", true))
    tokenizer.refuse("normalizer.clean_text", "must be true");
}

std::map<std::string, int> read_vocabulary(const fs::path& folder, const Config& tokenizer) {
  std::map<std::string, int> ids;
  if (tokenizer.has("model")) {
    require_berts_steps(tokenizer);
    const Config vocabulary = tokenizer.section("model").section("vocab");
    for (const std::string& word : vocabulary.keys()) ids[word] = vocabulary.integer(word);
    return ids;
  }
  const std::string text = read_text(folder / "vocab.txt");
  int id = 0;
  for (const std::string_view word : split(text, '\n')) {
    if (!word.empty()) ids[std::string(word)] = id;
    ++id;
  }
  return ids;
}

// Reads the added tokens, keyed by their ids.
std::map<int, Config> read_added_tokens(const fs::path& folder, const Config& tokenizer,
                                        const Config& settings) {
  std::map<int, Config> added;
  const Config decoder = settings.section("added_tokens_decoder");
  for (const std::string& id : decoder.keys()) {
    const std::optional<double> number = parse_number(id);
    if (!number || *number < 0 || *number > INT_MAX) decoder.refuse(id, "is no token id");
    added.emplace(static_cast<int>(*number), decoder.section(id));
  }
  for (const Config& token : tokenizer.sections("added_tokens")) added.emplace(token.integer("id"), token);
  if (added.empty() &&
      (!Config::if_present(folder / "added_tokens.json").keys().empty() ||
       !Config::if_present(folder / "special_tokens_map.json").is_empty("additional_special_tokens"))) {
    throw InputError("{}: its added tokens are in an old form; save the tokenizer again with transformers",
                     folder.string());
  }
  return added;
}

void write_normalizer(const Config& tokenizer, const Config& settings, bool lowers_case,
                      model::Metadata& metadata) {
  const bool from_settings = is_built_from_settings(settings);
  const Config source = from_settings ? settings : tokenizer.section("normalizer");
  if (!from_settings && !tokenizer.has("post_processor"))
    tokenizer.refuse("post_processor", "must put the first and the last token around a text");
  const bool lowers = source.flag(from_settings ? "do_lower_case" : "lowercase", true);
  metadata.set_flag("tokenizer.ggml.normalizer.lowercase", lowers || lowers_case);
  metadata.set_flag("tokenizer.ggml.normalizer.strip_accents", source.flag("strip_accents", lowers));
  metadata.set_flag("millrace.wordpiece.splits_chinese",
                    source.flag(from_settings ? "tokenize_chinese_chars" : "handle_chinese_chars", true));
}

}  // namespace

void write_wordpiece(const fs::path& folder, int size, bool lowers_case, model::Metadata& metadata) {
  const Config tokenizer = Config::if_present(folder / "tokenizer.json");
  const Config settings = Config::if_present(folder / "tokenizer_config.json");
  write_normalizer(tokenizer, settings, lowers_case, metadata);
  const std::map<std::string, int> ids = read_vocabulary(folder, tokenizer);
  std::vector<std::string> tokens(size);
  std::vector<std::int32_t> types(size, static_cast<int>(TokenType::kUnused));
  for (int id = 0; id < size; ++id) tokens[id] = std::format("[PAD{}]", id);
  const auto put = [&](int id, const std::string& spelling, TokenType type) {
    if (id < 0 || id >= size)
      throw InputError("{}: the token '{}' is beyond vocab_size", folder.string(), printable(spelling));
    tokens[id] = spelling;
    types[id] = static_cast<int>(type);
  };
  // A GGUF marks the piece that starts a word, whereas WordPiece marks the pieces that continue one.
  for (const auto& [word, id] : ids)
    put(id, word.starts_with("##") ? word.substr(2) : "\u2581" + word, TokenType::kNormal);

  struct Role {
    const char* setting;
    const char* usual;
    const char* key;
  };
  for (const auto& [setting, usual, key] : {Role{"cls_token", "[CLS]", "bos"},
                                            {"sep_token", "[SEP]", "seperator"},
                                            {"unk_token", "[UNK]", "unknown"},
                                            {"pad_token", "[PAD]", "padding"},
                                            {"mask_token", "[MASK]", "mask"}}) {
    const std::string word = settings.has_text(setting) ? settings.text(setting)
                                                        : settings.section(setting).text("content", usual);
    if (!ids.contains(word))
      throw InputError("{}: the vocabulary lacks {}", folder.string(), printable(word));
    put(ids.at(word), word, TokenType::kControl);
    metadata.set_integer(std::format("tokenizer.ggml.{}_token_id", key), ids.at(word));
  }

  std::vector<std::int32_t> as_written;
  std::vector<std::int32_t> normalized;
  for (const auto& [id, added] : read_added_tokens(folder, tokenizer, settings)) {
    // In a user's text, the tokens that have a role stay text.
    if (id >= 0 && id < size && types[id] == static_cast<int>(TokenType::kControl)) continue;
    if (added.flag("single_word", false)) added.refuse("single_word", "is not supported for an added token");
    const std::string word = added.text("content");
    if (word.starts_with("##") && ids.contains(word))
      added.refuse("content", "must not be the rest of a word, for an added token");
    put(id, "\u2581" + word, TokenType::kUserDefined);
    (added.flag("normalized", !added.flag("special", false)) ? normalized : as_written).push_back(id);
  }
  metadata.set_text("tokenizer.ggml.model", "bert");
  metadata.set_texts("tokenizer.ggml.tokens", tokens);
  metadata.set_integers("tokenizer.ggml.token_type", types);
  metadata.set_integers("millrace.wordpiece.added_as_written", as_written);
  metadata.set_integers("millrace.wordpiece.added_normalized", normalized);
}

}  // namespace millrace::import
