#pragma once

#include <memory>
#include <string>

#include "model/model_file.h"
#include "sample/params.h"
#include "text/chat_template.h"
#include "text/reply_grammars.h"
#include "text/tokenizer.h"

namespace millrace::text {

// The text side of a model: its vocabulary, chat format, grammars and ways of sampling. Any thread may use
// it.
class TextModel {
 public:
  // Reads only the model's metadata. `chat_template` is what --chat-template gave: empty for the model's
  // own, the name of a built-in format, or a Jinja file. Throws InputError.
  explicit TextModel(const model::ModelFile& model, const std::string& chat_template = {});

  [[nodiscard]] const Tokenizer& tokenizer() const { return tokenizer_; }
  // Throws InputError if the model's own template cannot be run; plain completions still work then.
  [[nodiscard]] const ChatTemplate& chat() const;
  [[nodiscard]] const ReplyGrammars& grammars() const { return grammars_; }
  // Returns the model's default sampling parameters, which apply where a request sets none.
  [[nodiscard]] const sample::Params& sampling() const { return sampling_; }

 private:
  ChatFormat format_;
  Tokenizer tokenizer_;
  ReplyGrammars grammars_{tokenizer_};
  sample::Params sampling_;
  std::unique_ptr<ChatTemplate> chat_;
  std::string chat_problem_;
};

}  // namespace millrace::text
