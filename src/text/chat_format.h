#pragma once

#include <string>
#include <vector>

#include "model/metadata.h"

namespace millrace::text {

// Everything that decides how a conversation is written for a model.
struct ChatFormat {
  std::string name;  // The format's name in error messages.
  std::string source;
  // The template for conversations with tools, if the model has a separate one.
  std::string source_with_tools;
  std::vector<std::string> stops;  // Strings that end a turn, since the model may have no token for that.
  bool is_built_in = false;
  bool reply_follows_space = false;
  // llama.cpp starts a chat with the BOS token even if the template does not write it, and the templates in
  // GGUF files that Millrace did not import may rely on that.
  bool relies_on_added_bos = false;
};

// `choice` is empty for the model's own template (`plain` if it has none), a built-in name, or a Jinja file.
// Throws InputError.
ChatFormat choose_chat_format(const model::Metadata& metadata, const std::string& choice);

std::string chat_format_names();

}  // namespace millrace::text
