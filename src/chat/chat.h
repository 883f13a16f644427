#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "chat/parser.h"

// llama.cpp's chat templates, which write a conversation as a prompt and know how the reply is written.
namespace millrace::chat {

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
  std::string answer_schema;  // The reply's JSON schema, if the reply is to be JSON.
  bool thinks = true;
  bool continues = false;                        // The reply goes on from the last message.
  std::map<std::string, std::string> variables;  // The template's variables, with each value as JSON.
  std::vector<Tool> unlisted_tools;  // Tools that the parser knows, but that the prompt does not show.
};

// The result of applying a chat template: the prompt, and what is needed to read the reply.
struct AppliedChat {
  std::string prompt;
  std::string opening;  // The end of the prompt, which belongs to the reply's turn.
  std::vector<std::string> stops;
  std::vector<std::string> markers;  // Spellings that the parser must see, even if they are control tokens.
  std::shared_ptr<const ChatParser> parser;
};

// A model's chat template, which any thread may use. Calls throw InputError with the template's complaint,
// and heed the thread's Budget.
class Chat {
 public:
  struct Vocabulary {
    std::string bos;
    std::string eos;
    std::map<std::string, Token> added;  // The added tokens that the template may use, by spelling.
  };
  // What a template supports of tools and reasoning.
  struct Abilities {
    bool lists_tools = false;
    bool writes_calls = false;
    bool reads_calls = false;  // Whether the template's parser finds tool calls in a reply.
    bool several_calls = false;
    // The levels of reasoning that the template tells apart, from the lowest.
    std::vector<std::string> efforts;
  };

  // If the template says nothing of reasoning, reasoning is read between <think> tags, provided that the
  // vocabulary has those. If the template shows no tool call, calls are read as JSON between <tool_call>
  // tags.
  Chat(const std::string& source, const Vocabulary& vocabulary);
  ~Chat();

  [[nodiscard]] AppliedChat apply(const ChatInput& input) const;
  [[nodiscard]] const Abilities& abilities() const { return abilities_; }

 private:
  struct Templates;
  std::unique_ptr<Templates> templates_;
  Abilities abilities_;
};

}  // namespace millrace::chat
