#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace millrace::text {

// How a family writes calls: `opener`, a JSON object with a name and arguments (or a list of them), `closer`.
struct ToolSyntax {
  std::string_view opener;  // If empty, a call is a reply that begins with the object.
  std::string_view closer;
  std::string_view arguments_key;
  bool listed;
};

inline constexpr ToolSyntax kTaggedCalls{"<tool_call>", "</tool_call>", "arguments", false};  // Qwen, Hermes
inline constexpr ToolSyntax kListedCalls{"[TOOL_CALLS]", "", "arguments", true};              // Mistral
inline constexpr ToolSyntax kBareCalls{"", "", "parameters", false};                          // Llama 3

// The syntax of the call to `name` in a prompt, if it is one of the above.
std::optional<ToolSyntax> find_tool_syntax(std::string_view prompt, std::string_view name);

struct ToolCall {
  std::string name;
  std::string arguments;  // JSON.
};

// Separates calls from text as a reply arrives, however it is cut up. A call is given out once it is whole;
// what only looked like one (bad JSON, an unknown name, a reply cut off) is given out as text.
class ToolCallParser {
 public:
  ToolCallParser(ToolSyntax syntax, std::vector<std::string> names);

  // Both append to `text` and `calls`.
  void push(std::string_view more, std::string& text, std::vector<ToolCall>& calls);
  void finish(std::string& text);

 private:
  enum class State { kText, kCall, kAfterCall, kOnlyText };

  // Each returns whether the state changed.
  bool read_text(std::string& text);
  bool read_call(std::string& text, std::vector<ToolCall>& calls);
  bool read_closer();
  bool give_up(std::string& text);
  bool parse_calls(std::string_view json, std::vector<ToolCall>& calls) const;

  ToolSyntax syntax_;
  std::vector<std::string> names_;
  State state_ = State::kText;
  std::string held_;
  // Where the JSON in held_ begins, and how far it has been scanned.
  std::size_t json_begin_ = 0;
  std::size_t scanned_ = 0;
  int depth_ = 0;
  bool in_string_ = false;
};

}  // namespace millrace::text
