#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/types.h"
#include "text/tool_calls.h"

namespace millrace::text {

class Tokenizer;

struct ToolShape {
  std::string name;
  std::string schema;  // Of its arguments, as JSON.
};

// What a reply may look like: an answer, or calls to `tools`.
struct ReplyShape {
  enum class Answer { kText, kJson, kNone };

  Answer answer = Answer::kText;
  std::string schema;  // For kJson.
  std::vector<ToolShape> tools;
  ToolSyntax syntax = kTaggedCalls;
  bool several_calls = true;
};

// Follows one reply through a grammar. One thread at a time.
class Matcher {
 public:
  struct State;

  explicit Matcher(std::unique_ptr<State> state);
  Matcher(const Matcher& other);
  ~Matcher();

  // Bit t % 32 of word t / 32 is set if token t may come next. Some bit always is.
  const std::vector<std::uint32_t>& allowed();
  void accept(Token token);
  // Not empty once the grammar has reached a dead end or has become too slow to follow.
  [[nodiscard]] const std::string& problem() const;

 private:
  std::unique_ptr<State> state_;
};

// Compiles grammars for one vocabulary, and keeps recent ones. Any thread may use it.
class Grammars {
 public:
  explicit Grammars(const Tokenizer& tokenizer);
  ~Grammars();

  // May take seconds. Throws InputError for a schema that is invalid or cannot be enforced whole.
  [[nodiscard]] Matcher compile(const ReplyShape& shape) const;

 private:
  struct Compiler;

  const Tokenizer& tokenizer_;
  std::unique_ptr<Compiler> compiler_;
};

}  // namespace millrace::text
