#include "grammar/matcher.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>

#include "base/budget.h"
#include "grammar/characters.h"

// The hooks that XGrammar calls: two for its messages, which quote the request, and Interrupt(), which
// cmake/xgrammar/interrupt.patch adds.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw millrace::InputError("{}", message.substr(0, 300));
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

void Interrupt() { millrace::Budget::check(); }  // NOLINT(misc-use-internal-linkage)

}  // namespace xgrammar

namespace millrace::grammar {
namespace {

constexpr std::int64_t kCacheBytes = 128'000'000;

}  // namespace

struct Matcher::State {
  xgrammar::GrammarMatcher matcher;
  int vocabulary;
};

Matcher::Matcher(std::unique_ptr<State> state) : state_(std::move(state)) {}

Matcher::Matcher(const Matcher& other)
    : state_(std::make_unique<State>(other.state_->matcher.Fork(), other.state_->vocabulary)) {}

Matcher::~Matcher() = default;

bool Matcher::accept(Token token) { return token < state_->vocabulary && state_->matcher.AcceptToken(token); }

bool Matcher::accept(std::u32string_view text) {
  return text.empty() || state_->matcher.AcceptString(encoded(text));
}

void Matcher::undo_token() { state_->matcher.Rollback(1); }

std::vector<std::uint32_t> Matcher::allowed() {
  std::vector<std::uint32_t> mask(xgrammar::GetBitmaskSize(state_->vocabulary));
  if (state_->matcher.IsTerminated()) return mask;
  auto words = static_cast<std::int64_t>(mask.size());
  DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  state_->matcher.FillNextTokenBitmask(&tensor);
  if (std::ranges::none_of(mask, std::identity()))
    throw InputError("the model has no token with which to go on");
  return mask;
}

struct Compiler::State {
  int vocabulary;
  xgrammar::GrammarCompiler compiler;
};

// Masks are worked out as replies reach them, so compiling takes time in step with the grammar alone.
Compiler::Compiler(const std::vector<std::string>& pieces, const std::vector<Token>& stop_tokens) {
  const auto size = static_cast<int>(pieces.size());
  const xgrammar::TokenizerInfo vocabulary(pieces, xgrammar::VocabType::RAW, size, stop_tokens);
  state_ = std::make_unique<State>(size, xgrammar::GrammarCompiler(vocabulary, 1, true, kCacheBytes, true));
}

Compiler::~Compiler() = default;

Matcher Compiler::compile(const std::string& ebnf) const {
  return Matcher(std::make_unique<Matcher::State>(
      xgrammar::GrammarMatcher(state_->compiler.CompileGrammar(ebnf)), state_->vocabulary));
}

}  // namespace millrace::grammar
