#include "text/tokenizer.h"

#include <llama.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/text.h"
#include "llama/runtime.h"

namespace millrace::text {
namespace {

// Some vocabularies mark these as control tokens, but a reply cannot be understood without them.
constexpr std::array<std::string_view, 5> kVisibleMarkers = {"[TOOL_CALLS]", "<tool_call>", "</tool_call>",
                                                             "<think>", "</think>"};

llama_model* load_vocabulary(const std::filesystem::path& gguf, bool without_space_prefix) {
  llama::start();
  llama::take_logged_error();
  std::array<ggml_backend_dev_t, 1> no_devices{};
  llama_model_params params = llama_model_default_params();
  params.vocab_only = true;
  params.load_mode = LLAMA_LOAD_MODE_NONE;
  params.devices = no_devices.data();
  const std::array<llama_model_kv_override, 2> overrides = {
      {{.tag = LLAMA_KV_OVERRIDE_TYPE_BOOL, .key = "tokenizer.ggml.add_space_prefix", .val_bool = false}}};
  if (without_space_prefix) params.kv_overrides = overrides.data();
  llama_model* model = llama_model_load_from_file(gguf.c_str(), params);
  if (model == nullptr)
    throw InputError("{}: cannot read its tokenizer: {}", gguf.string(),
                     printable(llama::take_logged_error()));
  return model;
}

std::string metadata_word(const llama_model* model, const char* key) {
  std::array<char, 32> word{};
  llama_model_meta_val_str(model, key, word.data(), word.size());
  return word.data();
}

std::string token_bytes(const llama_vocab* vocab, Token token, bool special) {
  std::string bytes(-std::min(0, llama_token_to_piece(vocab, token, nullptr, 0, 0, special)), '\0');
  if (!bytes.empty())
    llama_token_to_piece(vocab, token, bytes.data(), static_cast<int>(bytes.size()), 0, special);
  return bytes;
}

// Unicode's normal form C.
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

Tokenizer::Tokenizer(const std::filesystem::path& gguf)
    : model_(load_vocabulary(gguf, false), llama_model_free) {
  // Two steps of Hugging Face's tokenizers that libllama lacks. Other converters note neither.
  composes_accents_ = metadata_word(model_.get(), "millrace.tokenizer.normalizer") == "NFC" ||
                      metadata_word(model_.get(), "tokenizer.ggml.pre") == "qwen2";
  prepend_scheme_ = metadata_word(model_.get(), "millrace.tokenizer.prepend_scheme");
  if (!prepend_scheme_.empty()) model_.reset(load_vocabulary(gguf, true));

  vocab_ = llama_model_get_vocab(model_.get());
  if (llama_vocab_type(vocab_) == LLAMA_VOCAB_TYPE_NONE)
    throw InputError("{}: the model has no tokenizer", gguf.string());
  constexpr int kAdded = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED | LLAMA_TOKEN_ATTR_UNKNOWN;
  for (Token token = 0; token < llama_vocab_n_tokens(vocab_); ++token) {
    std::string spelled = spelling(token);
    longest_token_bytes_ = std::max(longest_token_bytes_, spelled.size());
    if ((llama_vocab_get_attr(vocab_, token) & kAdded) != 0 && !spelled.empty())
      added_tokens_.push_back(spelled);
    const bool marker = std::ranges::find(kVisibleMarkers, spelled) != kVisibleMarkers.end();
    pieces_.push_back(marker ? std::move(spelled) : token_bytes(vocab_, token, false));
    if (llama_vocab_is_eog(vocab_, token)) stop_tokens_.push_back(token);
  }
}

// libllama would put a space before every run of text between added tokens. Hugging Face's Metaspace spares a
// run that starts with one, and under the scheme "first" all but the first run.
std::string Tokenizer::with_space_prefixes(std::string_view text) const {
  std::array<bool, 256> begins_added{};
  for (const std::string& added : added_tokens_) begins_added[static_cast<unsigned char>(added[0])] = true;
  std::string spaced;
  for (bool run_begins = true; !text.empty();) {
    std::size_t length = 0;
    if (begins_added[static_cast<unsigned char>(text[0])]) {
      for (const std::string& added : added_tokens_)
        length = std::max(length, text.starts_with(added) ? added.size() : 0);
    }
    if (length == 0 && run_begins && !text.starts_with(' ') && !text.starts_with("\u2581")) spaced += ' ';
    if (prepend_scheme_ == "first") return spaced += text;
    run_begins = length > 0;
    spaced += text.substr(0, std::max<std::size_t>(length, 1));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return spaced;
}

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special) const {
  std::string normal;
  if (composes_accents_) text = normal = composed(text);
  if (!prepend_scheme_.empty()) text = normal = with_space_prefixes(text);
  std::vector<Token> tokens(text.size() + 8);
  const auto run = [&] {
    return llama_tokenize(vocab_, text.data(), static_cast<int>(text.size()), tokens.data(),
                          static_cast<int>(tokens.size()), add_special, true);
  };
  int count = run();
  if (count < 0) {
    tokens.resize(-count);
    count = run();
  }
  return {tokens.begin(), tokens.begin() + count};
}

std::string Tokenizer::spelling(Token token) const { return token_bytes(vocab_, token, true); }

std::optional<Token> Tokenizer::bos() const {
  const Token token = llama_vocab_bos(vocab_);
  return token >= 0 && token < size() ? std::optional(token) : std::nullopt;
}

std::optional<Token> Tokenizer::eos() const {
  const Token token = llama_vocab_eos(vocab_);
  return token >= 0 && token < size() ? std::optional(token) : std::nullopt;
}

bool Tokenizer::adds_bos() const { return llama_vocab_get_add_bos(vocab_); }

bool Tokenizer::adds_leading_space() const { return llama_vocab_type(vocab_) == LLAMA_VOCAB_TYPE_SPM; }

std::string Tokenizer::chat_template() const {
  const char* source = llama_model_chat_template(model_.get(), nullptr);
  return source == nullptr ? "" : source;
}

}  // namespace millrace::text
