#pragma once

#include <filesystem>
#include <memory>
#include <string>

namespace millrace::text {

class ChatTemplate;
class Grammars;
class Tokenizer;

// The text side of a model: its vocabulary, chat format and grammars. Any thread may use it.
class TextModel {
 public:
  // Reads only the metadata of `gguf`. `chat_template` is what --chat-template gave: empty for the model's
  // own, the name of a built-in format, or a Jinja file. Throws InputError.
  explicit TextModel(const std::filesystem::path& gguf, const std::string& chat_template = {});
  ~TextModel();

  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  // Throws InputError if the model's own template cannot be run; plain completions still work then.
  [[nodiscard]] const ChatTemplate& chat() const;
  [[nodiscard]] const Grammars& grammars() const { return *grammars_; }

 private:
  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<ChatTemplate> chat_;
  std::string chat_problem_;
  std::unique_ptr<Grammars> grammars_;
};

}  // namespace millrace::text
