#include "text/tokenizer.h"

#include <llama.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>

#include "base/budget.h"
#include "base/log.h"
#include "base/text.h"
#include "llama/runtime.h"

namespace millrace::text {
namespace {

// Some vocabularies mark these as control tokens, but a reply cannot be understood without them.
constexpr std::array<std::string_view, 5> kVisibleMarkers = {"[TOOL_CALLS]", "<tool_call>", "</tool_call>",
                                                             "<think>", "</think>"};

// Some of llama.cpp's pre-tokenizers use stack space for each letter of a word, so llama.cpp is given no more
// text than this at once.
constexpr std::size_t kChunkBytes = 4096;
// A chunk is not cut within this many bytes of its end, where the tokens may change with the text that
// follows.
constexpr std::size_t kUnsettledBytes = 256;

// Loads only the vocabulary, with its space prefix turned off, since llama.cpp would put a space before every
// chunk.
llama_model* load_vocabulary(const std::filesystem::path& gguf) {
  llama::start();
  llama::take_logged_error();
  std::array<ggml_backend_dev_t, 1> no_devices{};
  llama_model_params params = llama_model_default_params();
  params.vocab_only = true;
  params.load_mode = LLAMA_LOAD_MODE_NONE;
  params.devices = no_devices.data();
  const std::array<llama_model_kv_override, 3> overrides = {
      {{.tag = LLAMA_KV_OVERRIDE_TYPE_BOOL, .key = "tokenizer.ggml.add_space_prefix", .val_bool = false},
       {.tag = LLAMA_KV_OVERRIDE_TYPE_STR,
        .key = "tokenizer.ggml.metaspace.prepend_scheme",
        .val_str = "never"}}};
  params.kv_overrides = overrides.data();
  llama_model* model = llama_model_load_from_file(gguf.c_str(), params);
  if (model == nullptr)
    throw InputError("{}: cannot read its tokenizer: {}", gguf.string(),
                     printable(llama::take_logged_error()));
  return model;
}

std::set<Token> tokens_listed(const model::Metadata& metadata, const std::string& key) {
  const std::vector<std::int32_t> tokens =
      metadata.has(key) ? metadata.integers(key) : std::vector<std::int32_t>();
  return {tokens.begin(), tokens.end()};
}

std::string space_prefix_of(const model::Metadata& metadata, const llama_vocab* vocab) {
  if (metadata.has("millrace.tokenizer.prepend_scheme"))
    return metadata.text("millrace.tokenizer.prepend_scheme");
  const bool is_sentencepiece = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_SPM;
  if (is_sentencepiece) return metadata.flag("tokenizer.ggml.add_space_prefix", true) ? "every" : "";
  if (llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_UGM &&
      metadata.flag("tokenizer.ggml.add_space_prefix", false))
    return "always";
  return metadata.text("tokenizer.ggml.metaspace.prepend_scheme", "") == "first" ? "first" : "";
}

std::string token_bytes(const llama_vocab* vocab, Token token) {
  std::string bytes(-std::min(0, llama_token_to_piece(vocab, token, nullptr, 0, 0, true)), '\0');
  if (!bytes.empty())
    llama_token_to_piece(vocab, token, bytes.data(), static_cast<int>(bytes.size()), 0, true);
  return bytes;
}

// Returns `text` in Unicode's normal form C (NFC).
std::string composed(std::string_view text) {
  utf8proc_uint8_t* result = nullptr;
  const auto length =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                   static_cast<utf8proc_ssize_t>(text.size()), &result,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE + UTF8PROC_COMPOSE));  // NOLINT
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(result, std::free);
  return length < 0 ? std::string(text) : std::string(reinterpret_cast<const char*>(result), length);
}

}  // namespace

Tokenizer::Tokenizer(const model::ModelFile& model, std::string_view templates)
    : model_(load_vocabulary(model.vocabulary_file()), llama_model_free),
      vocab_(llama_model_get_vocab(model_.get())) {
  const model::Metadata& metadata = model.metadata();
  if (llama_vocab_type(vocab_) == LLAMA_VOCAB_TYPE_NONE)
    throw InputError("{}: the model has no tokenizer", metadata.file());
  const std::string splitter = metadata.text("tokenizer.ggml.pre", "");
  if (splitter.empty() && metadata.text("tokenizer.ggml.model", "") == "gpt2") {
    log::warning(
        "{} does not say how its tokenizer splits text (tokenizer.ggml.pre), so llama.cpp guesses, and "
        "replies may be worse. Use a newer conversion of the model",
        metadata.file());
  }
  // NFC normalization is a step of Hugging Face's tokenizers that older converters do not record.
  composes_accents_ = metadata.text("millrace.tokenizer.normalizer", "") == "NFC" || splitter == "qwen2";
  space_prefix_ = space_prefix_of(metadata, vocab_);
  read_tokens(metadata, templates);
  read_names(metadata);
}

// Going by their spelling, llama.cpp takes some ordinary tokens, such as Qwen's </s>, for control tokens that
// end a reply. A token is treated so here only if the file or the chat template also treats it as special.
void Tokenizer::read_tokens(const model::Metadata& metadata, std::string_view templates) {
  const std::string types_key = "tokenizer.ggml.token_type";
  const std::vector<std::int32_t> types =
      metadata.has(types_key)
          ? metadata.integers(types_key)
          : std::vector<std::int32_t>(llama_vocab_n_tokens(vocab_), LLAMA_TOKEN_TYPE_UNDEFINED);
  std::set<Token> ends = tokens_listed(metadata, "millrace.tokenizer.eos_token_ids");
  const bool lists_all_ends = !ends.empty();
  for (const char* role : {"eos", "eot", "eom"})
    ends.insert(metadata.integer(std::format("tokenizer.ggml.{}_token_id", role), -1));
  const std::set<Token> strip_left = tokens_listed(metadata, "millrace.tokenizer.lstrip_token_ids");
  const std::set<Token> strip_right = tokens_listed(metadata, "millrace.tokenizer.rstrip_token_ids");

  std::vector<AddedToken> added;
  for (Token token = 0; token < std::ssize(types); ++token) {
    const int attributes = llama_vocab_get_attr(vocab_, token);
    const bool looks_special = (attributes & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED |
                                              LLAMA_TOKEN_ATTR_UNKNOWN)) != 0;
    const std::string& spelled = pieces_.emplace_back(spelling(token));
    const bool in_templates =
        looks_special && !trim(spelled).empty() && templates.find(spelled) != std::string_view::npos;
    const bool is_special = looks_special && !spelled.empty() &&
                            (types[token] != LLAMA_TOKEN_TYPE_NORMAL || in_templates || ends.contains(token));
    if (ends.contains(token) ||
        (is_special && llama_vocab_is_eog(vocab_, token) && (in_templates || !lists_all_ends)))
      stop_tokens_.push_back(token);
    if (!is_special) continue;
    const bool is_control = (attributes & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) != 0;
    const bool is_visible = std::ranges::count(kVisibleMarkers, spelled) > 0;
    // The file's token type is checked too, because llama.cpp changes the type of some control tokens to make
    // them visible.
    added.push_back(
        {.spelling = spelled,
         .token = token,
         .is_control = is_control,
         .is_marker = is_control || is_visible || in_templates || types[token] == LLAMA_TOKEN_TYPE_CONTROL,
         .strips_left = (attributes & LLAMA_TOKEN_ATTR_LSTRIP) != 0 || strip_left.contains(token),
         .strips_right = (attributes & LLAMA_TOKEN_ATTR_RSTRIP) != 0 || strip_right.contains(token)});
    if (is_control && !is_visible) pieces_.back().clear();
  }
  added_ = AddedTokens(std::move(added));
}

void Tokenizer::read_names(const model::Metadata& metadata) {
  const std::map<std::string, Token> roles = {
      {"bos_token", llama_vocab_bos(vocab_)},
      {"eos_token", llama_vocab_eos(vocab_)},
      {"pad_token", llama_vocab_pad(vocab_)},
      {"sep_token", llama_vocab_sep(vocab_)},
      {"mask_token", llama_vocab_mask(vocab_)},
      {"unk_token", metadata.integer("tokenizer.ggml.unknown_token_id", -1)}};
  for (const auto& [name, token] : roles) {
    if (token >= 0 && token < size()) named_[name] = spelling(token);
  }
  const std::string key = "millrace.tokenizer.named_tokens";
  const std::vector<std::string_view> pairs =
      metadata.has(key) ? metadata.texts(key) : std::vector<std::string_view>();
  for (std::size_t i = 0; i + 1 < pairs.size(); i += 2) named_.emplace(pairs[i], pairs[i + 1]);
}

std::vector<Token> Tokenizer::encode(std::string_view text, Reading reading) const {
  std::vector<Token> tokens;
  if (reading.add_special && adds_bos() && bos()) tokens.push_back(llama_vocab_bos(vocab_));
  bool is_first = true;
  added_.split(
      text, reading.was_shielded,
      [&](std::string_view run, bool continues) {
        const bool has_space = run.starts_with(' ') || run.starts_with("\u2581");
        const bool spaced =
            !continues &&
            (space_prefix_ == "every" ||
             (!has_space && (space_prefix_ == "always" || (space_prefix_ == "first" && is_first))));
        is_first = false;
        encode_run((spaced ? " " : "") + (composes_accents_ ? composed(run) : std::string(run)), reading.most,
                   tokens);
        return tokens.size() <= reading.most;
      },
      [&](const AddedToken& added) {
        is_first = false;
        tokens.push_back(added.token);
        return tokens.size() <= reading.most;
      });
  if (reading.add_special && llama_vocab_get_add_eos(vocab_)) tokens.push_back(llama_vocab_eos(vocab_));
  return tokens;
}

void Tokenizer::encode_run(std::string_view text, std::size_t most, std::vector<Token>& tokens) const {
  while (!text.empty() && tokens.size() <= most) {
    Budget::check_now();
    std::size_t length = std::min(text.size(), kChunkBytes);
    while (length < text.size() && length > kChunkBytes - 4 && (text[length] & 0xC0) == 0x80) --length;
    std::vector<Token> own(length + 8);
    const auto run = [&] {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the length goes with it.
      return llama_tokenize(vocab_, text.data(), static_cast<int>(length), own.data(),
                            static_cast<int>(own.size()), false, false);
    };
    const int count = run();
    own.resize(std::abs(count));
    if (count < 0) run();
    std::size_t kept = own.size();
    if (length < text.size()) std::tie(length, kept) = safe_cut(text.substr(0, length), own);
    tokens.insert(tokens.end(), own.begin(), own.begin() + static_cast<std::ptrdiff_t>(kept));
    text.remove_prefix(length);
  }
}

// Finds the best place to cut a chunk: where a word or a line begins, or else a token. Returns the numbers of
// bytes and of tokens before that place.
std::pair<std::size_t, std::size_t> Tokenizer::safe_cut(std::string_view text,
                                                        const std::vector<Token>& tokens) const {
  const auto is_blank = [&](std::size_t at) {
    return std::isspace(static_cast<unsigned char>(text[at])) != 0;
  };
  const auto is_letter = [&](std::size_t at) {
    return std::isalpha(static_cast<unsigned char>(text[at])) != 0;
  };
  std::pair best(text.size(), tokens.size());
  int best_rank = 0;
  std::size_t at = text.size();
  for (std::size_t count = tokens.size(); count-- > 0 && best_rank < 3;) {
    const std::string& bytes = pieces_[tokens[count]];
    if (!text.substr(0, at).ends_with(bytes)) break;  // The tokenizer has changed the text.
    at -= bytes.size();
    if (at < kUnsettledBytes) break;
    if (at + kUnsettledBytes > text.size() || (text[at] & 0xC0) == 0x80) continue;
    const bool starts_word =
        (text[at] == ' ' && !is_blank(at - 1)) || (text[at - 1] == '\n' && is_letter(at));
    const int rank =
        starts_word ? 3
        : is_letter(at - 1) && std::ispunct(static_cast<unsigned char>(text[at])) != 0 && text[at] != '\''
            ? 2
            : 1;
    if (rank > best_rank) best = {at, count};
    best_rank = std::max(best_rank, rank);
  }
  return best;
}

std::string Tokenizer::spelling(Token token) const { return token_bytes(vocab_, token); }

std::string Tokenizer::decode(const std::vector<Token>& tokens) const {
  std::string text;
  bool starts_run = true;
  for (const Token token : tokens) {
    const std::string bytes = spelling(token);
    const bool is_added = added_.find(bytes) != nullptr;
    const bool is_first = text.empty() || (bos() && text == spelling(llama_vocab_bos(vocab_)));
    const bool has_prefix = starts_run && !is_added && bytes.starts_with(' ') &&
                            (space_prefix_ == "first" ? is_first : !space_prefix_.empty());
    text.append(bytes, has_prefix ? 1 : 0);
    starts_run = is_added;
  }
  return text;
}

std::optional<Token> Tokenizer::bos() const {
  const Token token = llama_vocab_bos(vocab_);
  return token >= 0 && token < size() ? std::optional(token) : std::nullopt;
}

bool Tokenizer::adds_bos() const { return llama_vocab_get_add_bos(vocab_); }

bool Tokenizer::adds_leading_space() const { return llama_vocab_type(vocab_) == LLAMA_VOCAB_TYPE_SPM; }

std::optional<Tokenizer::Infill> Tokenizer::infill() const {
  const Infill tokens{llama_vocab_fim_pre(vocab_), llama_vocab_fim_suf(vocab_), llama_vocab_fim_mid(vocab_)};
  return std::min({tokens.prefix, tokens.suffix, tokens.middle}) >= 0 ? std::optional(tokens) : std::nullopt;
}

}  // namespace millrace::text
