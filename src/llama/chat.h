#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "llama/chat_parser.h"

// llama.cpp's chat templates, which write a conversation as a prompt and know how the reply is written.
namespace millrace::llama {

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // A JSON schema.
};

struct ChatInput {
  std::vector<Message> messages;
  std::vector<Tool> tools;
  bool must_call = false;
  bool several_calls = true;
  std::string answer_schema;  // If the reply is to be JSON.
  bool thinks = true;
  bool continues = false;                        // The reply goes on from the last message.
  std::map<std::string, std::string> variables;  // As JSON.
  std::vector<Tool> unlisted_tools;              // The parser knows them, but the prompt does not show them.
};

struct AppliedChat {
  std::string prompt;
  std::string opening;  // The end of the prompt, which belongs to the reply's turn.
  std::vector<std::string> stops;
  std::vector<std::string> markers;  // Spellings that the parser must see, even if they are control tokens.
  std::shared_ptr<const ChatParser> parser;
};

// Any thread may use it. Calls throw InputError with the template's complaint, and heed the thread's Budget.
class Chat {
 public:
  struct Vocabulary {
    std::string bos;
    std::string eos;
    std::map<std::string, Token> added;  // Those that the template may use.
  };
  struct Abilities {
    bool lists_tools = false;
    bool writes_calls = false;
    bool reads_calls = false;  // Its parser finds them in a reply.
    bool several_calls = false;
    std::vector<std::string> efforts;  // The levels of reasoning that it tells apart, from the lowest.
  };

  // A template that says nothing of thoughts reads them between <think> tags, if the vocabulary has those.
  // One that shows no call reads them as JSON between <tool_call> tags.
  Chat(const std::string& source, const Vocabulary& vocabulary);
  ~Chat();

  [[nodiscard]] AppliedChat apply(const ChatInput& input) const;
  [[nodiscard]] const Abilities& abilities() const { return abilities_; }

 private:
  struct Templates;
  std::unique_ptr<Templates> templates_;
  Abilities abilities_;
};

}  // namespace millrace::llama
