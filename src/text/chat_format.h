#pragma once

#include <string>
#include <vector>

namespace millrace::text {

class Tokenizer;

// Everything that decides how a conversation is written for a model.
struct ChatFormat {
  std::string name;  // For messages.
  std::string source;
  std::string bos_token;
  std::string eos_token;
  std::vector<std::string> stops;  // End a turn, for a model that may have no token that does.
  bool reply_follows_space = false;
};

// `choice` is empty for the model's own template (`plain` if it has none), a built-in name, or a Jinja file.
// Throws InputError.
ChatFormat choose_chat_format(const Tokenizer& tokenizer, const std::string& choice);

std::string chat_format_names();

}  // namespace millrace::text
