#include "import/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "import/vocabulary.h"
#include "model/config.h"
#include "model/tokenizer_check.h"

namespace millrace::import {
namespace {

using model::Config;

// Added tokens may be listed in either of two other files.
void add_listed_tokens(const fs::path& folder, const Config& settings, Vocabulary& vocabulary) {
  const Config added = Config::if_present(folder / "added_tokens.json");
  for (const std::string& text : added.keys()) {
    vocabulary.pieces.try_emplace(added.integer(text), Piece{.text = text, .type = TokenType::kUserDefined});
  }
  const Config decoder = settings.section("added_tokens_decoder");
  for (const std::string& id : decoder.keys()) {
    const double number = parse_number(id).value_or(-1);
    if (number < 0 || number > 1e9) decoder.refuse(id, "is not a token id");
    const Config token = decoder.section(id);
    Piece& piece = vocabulary.pieces[static_cast<int>(number)];
    piece.text = token.text("content");
    piece.strips_left = token.flag("lstrip", piece.strips_left);
    piece.strips_right = token.flag("rstrip", piece.strips_right);
    if (piece.type == TokenType::kUnknown) continue;
    piece.type = token.flag("special", false) ? TokenType::kControl : TokenType::kUserDefined;
  }
}

Vocabulary read_vocabulary(const fs::path& folder, const Config& settings,
                           const model::Hyperparameters& parameters) {
  Vocabulary vocabulary;
  if (fs::exists(folder / "tokenizer.json")) {
    vocabulary = read_tokenizer_json(folder / "tokenizer.json");
  } else if (fs::exists(folder / "tokenizer.model")) {
    vocabulary = read_sentencepiece(folder / "tokenizer.model");
    // The leading space follows the "legacy" setting, as it does in transformers.
    if (!vocabulary.space_prefix.empty())
      vocabulary.space_prefix = settings.flag("legacy", false) ? "always" : "first";
  } else if (fs::exists(folder / "vocab.json")) {
    vocabulary =
        read_vocab_and_merges(folder, parameters.family->name.starts_with("qwen") ? "qwen2" : "gpt-2");
  } else {
    throw InputError(
        "{} has no tokenizer: it needs tokenizer.json, tokenizer.model, or vocab.json with merges.txt",
        folder.string());
  }
  add_listed_tokens(folder, settings, vocabulary);
  return vocabulary;
}

// One piece for each row of the embedding.
std::vector<Piece> fit_pieces(const Vocabulary& vocabulary, int rows) {
  std::vector<Piece> pieces(rows);
  for (const auto& [id, piece] : vocabulary.pieces) {
    if (id >= 0 && id < rows) {
      pieces[id] = piece;
    } else if (piece.type == TokenType::kNormal) {
      throw InputError("{} has token id {}, but config.json's vocab_size is {}", vocabulary.file, id, rows);
    } else {
      log::warning("{}: the model has no embedding for the added token {}", vocabulary.file, piece.text);
    }
  }
  for (int id = 0; id < rows; ++id) {
    if (pieces[id].text.empty()) pieces[id] = {std::format("[PAD{}]", id), -1e9F, TokenType::kUnused};
  }
  return pieces;
}

class TokenizerWriter {
 public:
  TokenizerWriter(const fs::path& folder, const model::Hyperparameters& parameters, model::Metadata& metadata)
      : folder_(folder),
        metadata_(metadata),
        settings_(Config::if_present(folder / "tokenizer_config.json")),
        vocabulary_(read_vocabulary(folder, settings_, parameters)),
        pieces_(fit_pieces(vocabulary_, parameters.vocabulary)) {
    for (std::size_t id = 0; id < pieces_.size(); ++id) ids_.emplace(pieces_[id].text, static_cast<int>(id));
  }

  void write() {
    vocabulary_.pre_tokenizer.empty() ? write_sentencepiece() : write_byte_level();
    write_special_tokens();
    write_names();
    write_templates();
    std::vector<std::string> texts;
    std::vector<std::int32_t> types;
    std::vector<std::int32_t> left;
    std::vector<std::int32_t> right;
    for (const Piece& piece : pieces_) {
      if (piece.strips_left) left.push_back(static_cast<std::int32_t>(texts.size()));
      if (piece.strips_right) right.push_back(static_cast<std::int32_t>(texts.size()));
      texts.push_back(piece.text);
      types.push_back(static_cast<std::int32_t>(piece.type));
    }
    metadata_.set_texts("tokenizer.ggml.tokens", texts);
    metadata_.set_integers("tokenizer.ggml.token_type", types);
    if (!left.empty()) metadata_.set_integers("millrace.tokenizer.lstrip_token_ids", left);
    if (!right.empty()) metadata_.set_integers("millrace.tokenizer.rstrip_token_ids", right);
  }

 private:
  void write_byte_level() {
    metadata_.set_text("tokenizer.ggml.model", "gpt2");
    metadata_.set_text("tokenizer.ggml.pre", vocabulary_.pre_tokenizer);
    metadata_.set_texts("tokenizer.ggml.merges", vocabulary_.merges);
    if (vocabulary_.nfc) metadata_.set_text("millrace.tokenizer.normalizer", "NFC");
  }

  void write_sentencepiece() {
    for (int byte = 0; byte < 256; ++byte) {
      const auto found = ids_.find(std::format("<0x{:02X}>", byte));
      if (found == ids_.end()) {
        throw InputError(
            "{} is neither byte-level nor has the byte token <0x{:02X}>, so it cannot spell every text",
            vocabulary_.file, byte);
      }
      pieces_[found->second].type = TokenType::kByte;
    }
    std::vector<float> scores;
    scores.reserve(pieces_.size());
    for (const Piece& piece : pieces_) scores.push_back(piece.score);
    metadata_.set_text("tokenizer.ggml.model", "llama");
    metadata_.set_text("tokenizer.ggml.pre", "default");
    metadata_.set_numbers("tokenizer.ggml.scores", scores);
    metadata_.set_flag("tokenizer.ggml.add_space_prefix", !vocabulary_.space_prefix.empty());
    if (vocabulary_.space_prefix == "first" || vocabulary_.space_prefix == "always") {
      metadata_.set_text("millrace.tokenizer.prepend_scheme", vocabulary_.space_prefix);
    }
  }

  // The ids that the checkpoint's files give for "bos", "eos", "unk" or "pad", the tokenizer's own first.
  std::vector<std::int32_t> special_ids(const std::string& role) {
    std::vector<std::int32_t> ids;
    const auto add = [&](std::int64_t id) {
      if (id >= 0 && id < std::ssize(pieces_) && std::ranges::count(ids, id) == 0)
        ids.push_back(static_cast<std::int32_t>(id));
    };
    const auto add_text = [&](const std::string& text) {
      const auto found = ids_.find(text);
      if (found == ids_.end()) return;
      add(found->second);
      if (TokenType& type = pieces_[found->second].type; type == TokenType::kNormal)
        type = TokenType::kControl;
    };
    if (role == "bos" && vocabulary_.bos) add_text(*vocabulary_.bos);
    const std::string key = role + "_token";
    const Config names =
        settings_.has(key) ? settings_ : Config::if_present(folder_ / "special_tokens_map.json");
    if (names.has(key)) add_text(names.has_text(key) ? names.text(key) : names.section(key).text("content"));
    for (const char* file : {"generation_config.json", "config.json"}) {
      const std::vector<std::int64_t> listed = Config::if_present(folder_ / file).integers(key + "_id");
      std::ranges::for_each(listed, add);
      if (!listed.empty()) break;
    }
    return ids;
  }

  void write_special_tokens() {
    const auto set = [&](std::string_view role, const std::vector<std::int32_t>& ids, std::size_t index) {
      if (index < ids.size())
        metadata_.set_integer(std::format("tokenizer.ggml.{}_token_id", role), ids[index]);
    };
    const std::vector<std::int32_t> starts = special_ids("bos");
    const std::vector<std::int32_t> ends = special_ids("eos");
    if (ends.empty())
      throw InputError("{}: no file names an end-of-text token (eos_token) that the model has",
                       folder_.string());
    set("bos", starts.empty() ? ends : starts, 0);  // Otherwise libllama picks an arbitrary one.
    set("unknown", special_ids("unk"), 0);
    set("padding", special_ids("pad"), 0);
    set("eos", ends, 0);
    set("eot", ends, 1);
    set("eom", ends, 2);
    metadata_.set_integers("millrace.tokenizer.eos_token_ids", ends);
    const bool add_bos =
        vocabulary_.add_bos.value_or(settings_.flag("add_bos_token", vocabulary_.pre_tokenizer.empty()));
    metadata_.set_flag("tokenizer.ggml.add_bos_token", add_bos && !starts.empty());
    metadata_.set_flag("tokenizer.ggml.add_eos_token", false);
  }

  // Writes each name that a template may use, such as pad_token, followed by its spelling.
  void write_names() {
    std::vector<std::string> pairs;
    for (const Config& names : {settings_, Config::if_present(folder_ / "special_tokens_map.json")}) {
      for (const std::string& key : names.keys()) {
        if (!key.ends_with("_token") || key.starts_with("add_") || !names.has(key)) continue;
        pairs.insert(pairs.end(),
                     {key, names.has_text(key) ? names.text(key) : names.section(key).text("content")});
      }
    }
    if (!pairs.empty()) metadata_.set_texts("millrace.tokenizer.named_tokens", pairs);
  }

  void write_templates() {
    const std::string key = "tokenizer.chat_template";
    if (fs::exists(folder_ / kToolTemplate))
      metadata_.set_text(key + ".tool_use", read_text(folder_ / kToolTemplate));
    if (fs::exists(folder_ / "chat_template.jinja"))
      return metadata_.set_text(key, read_text(folder_ / "chat_template.jinja"));
    const Config source =
        settings_.has("chat_template") ? settings_ : Config::if_present(folder_ / "chat_template.json");
    if (source.has_text("chat_template")) return metadata_.set_text(key, source.text("chat_template"));
    for (const Config& named : source.sections("chat_template")) {
      const std::string name = printable(named.text("name").substr(0, 64));
      metadata_.set_text(name == "default" ? key : std::format("{}.{}", key, name), named.text("template"));
    }
  }

  const fs::path& folder_;
  model::Metadata& metadata_;
  Config settings_;
  Vocabulary vocabulary_;
  std::vector<Piece> pieces_;
  std::unordered_map<std::string, int> ids_;
};

}  // namespace

void write_tokenizer(const fs::path& folder, const model::Hyperparameters& parameters,
                     model::Metadata& metadata) {
  TokenizerWriter(folder, parameters, metadata).write();
  model::check_tokenizer(metadata, parameters.vocabulary);
}

}  // namespace millrace::import
