#include "text/text_model.h"

#include "base/error.h"
#include "base/log.h"
#include "text/chat_template.h"
#include "text/grammar.h"
#include "text/tokenizer.h"

namespace millrace::text {

TextModel::TextModel(const std::filesystem::path& gguf, const std::string& chat_template)
    : tokenizer_(std::make_unique<Tokenizer>(gguf)), grammars_(std::make_unique<Grammars>(*tokenizer_)) {
  try {
    chat_ = std::make_unique<ChatTemplate>(choose_chat_format(*tokenizer_, chat_template));
  } catch (const InputError& error) {
    if (!chat_template.empty()) throw;
    chat_problem_ = std::format("{}. Start the server with --chat-template and one of {}, or a Jinja file",
                                error.what(), chat_format_names());
    log::warning("Chat is off: {}", chat_problem_);
  }
}

TextModel::~TextModel() = default;

const ChatTemplate& TextModel::chat() const {
  if (!chat_) throw InputError("{}", chat_problem_);
  return *chat_;
}

}  // namespace millrace::text
