#include "text/passage_tokenizer.h"

#include <llama.h>

#include <array>

#include "base/budget.h"
#include "base/error.h"
#include "llama/runtime.h"

namespace millrace::text {
namespace {

// The most text that llama.cpp is given at once, since some of its pre-tokenizers use stack space for each
// letter of a word.
constexpr std::size_t kPieceBytes = 4096;
constexpr Token kBertUnknownToken = 100;

llama_model* load_whole_vocabulary(const fs::path& gguf) {
  llama::start();
  std::array<ggml_backend_dev_t, 1> no_devices{};
  llama_model_params params = llama_model_default_params();
  params.vocab_only = true;
  params.devices = no_devices.data();
  llama_model* model = llama_model_load_from_file(gguf.c_str(), params);
  if (model == nullptr)
    throw InputError("{}: cannot read its tokenizer: {}", gguf.string(), llama::take_logged_error());
  return model;
}

// Returns where the next piece of `text` ends: before a space that follows a word, where every kind of
// tokenizer starts a token, or else between characters.
std::size_t piece_end(std::string_view text) {
  if (text.size() <= kPieceBytes) return text.size();
  const std::size_t word = text.find_last_not_of(" \n\t", text.rfind(' ', kPieceBytes));
  if (word < kPieceBytes && word > 0) return word + 1;
  std::size_t end = kPieceBytes;
  while (end > kPieceBytes - 4 && (text[end] & 0xc0) == 0x80) --end;
  return end;
}

}  // namespace

PassageTokenizer::PassageTokenizer(const model::EmbeddingModel& model)
    : model_(load_whole_vocabulary(model.file.path()), llama_model_free),
      prompt_(model.metadata.text("millrace.embedding.prompt", "")) {
  const llama_vocab* vocab = llama_model_get_vocab(model_.get());
  const bool is_wordpiece = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_WPM;
  if (is_wordpiece)
    wordpiece_.emplace(model.metadata,
                       model.metadata.integer("tokenizer.ggml.unknown_token_id", kBertUnknownToken));
  const auto add = [](std::vector<Token>& to, bool wanted, Token token) {
    if (wanted && token != LLAMA_TOKEN_NULL) to.push_back(token);
  };
  add(before_, is_wordpiece || llama_vocab_get_add_bos(vocab), llama_vocab_bos(vocab));
  add(after_, is_wordpiece || llama_vocab_get_add_eos(vocab),
      is_wordpiece ? llama_vocab_sep(vocab) : llama_vocab_eos(vocab));
  before_pair_ = before_;
  between_ = after_pair_ = after_;
  add(between_, !is_wordpiece && llama_vocab_get_add_sep(vocab), llama_vocab_sep(vocab));

  const std::string key = "tokenizer.chat_template.rerank";
  if (!model.metadata.has(key)) return;
  const std::string form = model.metadata.text(key);
  constexpr std::string_view kQuery = "{query}";
  constexpr std::string_view kDocument = "{document}";
  const std::size_t query = form.find(kQuery);
  const std::size_t document = form.find(kDocument, query);
  if (document == std::string::npos) model.metadata.refuse(key, "must hold {query} and then {document}");
  before_pair_ = tokenize(form.substr(0, query), true);
  between_ = tokenize(form.substr(query + kQuery.size(), document - query - kQuery.size()), true);
  after_pair_ = tokenize(form.substr(document + kDocument.size()), true);
}

int PassageTokenizer::size() const { return llama_vocab_n_tokens(llama_model_get_vocab(model_.get())); }

std::vector<Token> PassageTokenizer::tokenize(std::string_view text, bool is_own) const {
  std::vector<Token> tokens(4 * text.size() + 4);
  const int count =
      llama_tokenize(llama_model_get_vocab(model_.get()), text.data(), static_cast<int>(text.size()),
                     tokens.data(), static_cast<int>(tokens.size()), false, is_own);
  if (count < 0) throw InputError("the text grows too much when it is normalised");
  tokens.resize(count);
  return tokens;
}

std::vector<Token> PassageTokenizer::encode(std::string_view text, std::size_t most) const {
  const std::string prompted = prompt_ + std::string(text);
  if (wordpiece_) return wordpiece_->encode(prompted, most);
  std::vector<Token> tokens;
  for (text = prompted; !text.empty() && tokens.size() <= most;) {
    Budget::check();
    const std::size_t end = piece_end(text);
    std::ranges::copy(tokenize(text.substr(0, end), false), std::back_inserter(tokens));
    text.remove_prefix(end);
  }
  return tokens;
}

Passage PassageTokenizer::frame(const std::vector<Token>& text) const {
  Passage passage{before_};
  for (const auto* part : {&text, &after_})
    passage.tokens.insert(passage.tokens.end(), part->begin(), part->end());
  return passage;
}

Passage PassageTokenizer::frame(const std::vector<Token>& query, const std::vector<Token>& document) const {
  Passage passage{before_pair_, static_cast<int>(before_pair_.size() + query.size() + between_.size())};
  for (const auto* part : {&query, &between_, &document, &after_pair_})
    passage.tokens.insert(passage.tokens.end(), part->begin(), part->end());
  return passage;
}

}  // namespace millrace::text
