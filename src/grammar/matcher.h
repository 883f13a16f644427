#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/types.h"

// A wrapper of XGrammar, which finds the tokens that a grammar allows. Its work heeds the thread's Budget.
namespace millrace::grammar {

// Follows one reply through a grammar. One thread at a time may use a Matcher, and none after a call has
// thrown.
class Matcher {
 public:
  struct State;

  explicit Matcher(std::unique_ptr<State> state);
  Matcher(const Matcher& other);
  ~Matcher();

  // Both overloads return false and change nothing if the grammar does not allow the token or text.
  bool accept(Token token);
  bool accept(std::u32string_view text);
  void undo_token();

  // Bit t % 32 of word t / 32 is set if token t may come next. Throws InputError if none may.
  std::vector<std::uint32_t> allowed();

 private:
  std::unique_ptr<State> state_;
};

// Compiles grammars for one vocabulary, and keeps recent ones. Any thread may use it.
class Compiler {
 public:
  // A token whose piece is empty is never allowed.
  Compiler(const std::vector<std::string>& pieces, const std::vector<Token>& stop_tokens);
  ~Compiler();

  [[nodiscard]] Matcher compile(const std::string& ebnf) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace millrace::grammar
