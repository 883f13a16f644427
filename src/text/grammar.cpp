#include "text/grammar.h"

#include <xgrammar/xgrammar.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <mutex>

#include "base/error.h"
#include "text/schema.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace {
thread_local std::string xgrammar_warning;
}  // namespace

// XGrammar's logging hooks. It warns when it drops part of a schema, and its messages quote the request.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw millrace::InputError("{}", message.substr(0, 300));
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  xgrammar_warning = message.substr(0, 300);
}

}  // namespace xgrammar

namespace millrace::text {
namespace {

constexpr std::int64_t kCacheBytes = 128'000'000;
// Masks are made on the thread that schedules the cluster, so one reply may not hold it for long.
constexpr double kMaxStepSeconds = 0.25;

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

Json read_schema(const std::string& schema) { return enforceable_schema(parse_json(schema, "schema")); }

// Spacing is fixed, since a model that may choose it can write spaces until it runs out of tokens.
xgrammar::Grammar answer_grammar(const std::string& schema) {
  return xgrammar::Grammar::FromJSONSchema(dump_json(read_schema(schema)), false, std::nullopt,
                                           std::pair<std::string, std::string>(", ", ": "));
}

xgrammar::Grammar calls_grammar(const ReplyShape& shape) {
  const ToolSyntax& syntax = shape.syntax;
  const bool tagged = !syntax.closer.empty();
  const bool among_text = shape.answer == ReplyShape::Answer::kText;
  const bool one_list = syntax.listed && !among_text;
  const std::string opener = one_list ? ""
                                      : std::string(syntax.opener) + (syntax.listed ? "["
                                                                      : tagged      ? "\n"
                                                                                    : "");
  const std::string closer = one_list        ? ""
                             : syntax.listed ? "]"
                             : tagged        ? "\n" + std::string(syntax.closer)
                                             : "";

  Json tags = Json::array();
  for (const ToolShape& tool : shape.tools) {
    const Json arguments = {
        {"type", "json_schema"}, {"json_schema", read_schema(tool.schema)}, {"max_whitespace_cnt", 1}};
    const std::string begin =
        std::format(R"({}{{"name": {}, "{}": )", opener, json_string(tool.name), syntax.arguments_key);
    tags.push_back({{"type", "tag"}, {"begin", begin}, {"content", arguments}, {"end", "}" + closer}});
  }
  Json format = {{"tags", tags}, {"stop_after_first", !shape.several_calls || syntax.opener.empty()}};
  if (among_text) {
    format["type"] = "triggered_tags";
    format["triggers"] = Json::array({syntax.opener.empty() ? R"({"name":)" : syntax.opener});
  } else {
    format["type"] = "tags_with_separator";
    format["separator"] = one_list ? ", " : "\n";
    format["at_least_one"] = true;
  }
  if (one_list) {
    const auto literal = [](const std::string& text) {
      return Json{{"type", "const_string"}, {"value", text}};
    };
    format = {{"type", "sequence"},
              {"elements", Json::array({literal(std::string(syntax.opener) + "["), format, literal("]")})}};
  }
  auto result =
      xgrammar::Grammar::FromStructuralTag(dump_json({{"type", "structural_tag"}, {"format", format}}));
  if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&result))
    throw InputError("{}", std::visit([](const auto& cause) { return cause.what(); }, *error));
  return std::get<xgrammar::Grammar>(std::move(result));
}

xgrammar::Grammar reply_grammar(const ReplyShape& shape) {
  if (shape.tools.empty()) return answer_grammar(shape.schema);
  if (shape.answer != ReplyShape::Answer::kJson) return calls_grammar(shape);
  return xgrammar::Grammar::Union({answer_grammar(shape.schema), calls_grammar(shape)});
}

}  // namespace

struct Matcher::State {
  xgrammar::GrammarMatcher matcher;
  std::vector<std::uint32_t> mask;
  bool mask_is_current = false;
  std::string problem;

  template <typename Step>
  void guard(Step step) {
    if (!problem.empty()) return;
    const double start_s = thread_seconds();
    try {
      if (!step()) problem = "the schema allows no way to continue this reply";
    } catch (const std::exception& error) {
      problem = std::format("the schema cannot be followed: {}", error.what());
    }
    if (thread_seconds() - start_s > kMaxStepSeconds)
      problem = "the schema is too ambiguous to follow quickly";
  }
};

Matcher::Matcher(std::unique_ptr<State> state) : state_(std::move(state)) {}

Matcher::Matcher(const Matcher& other) : state_(std::make_unique<State>(*other.state_)) {
  state_->matcher = other.state_->matcher.Fork();
}

Matcher::~Matcher() = default;

const std::vector<std::uint32_t>& Matcher::allowed() {
  std::vector<std::uint32_t>& mask = state_->mask;
  if (state_->mask_is_current || state_->matcher.IsTerminated()) return mask;
  state_->guard([&] {
    auto words = static_cast<std::int64_t>(mask.size());
    DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
    state_->matcher.FillNextTokenBitmask(&tensor);
    return std::ranges::any_of(mask, [](std::uint32_t word) { return word != 0; });
  });
  if (!state_->problem.empty()) mask[0] |= 1;
  state_->mask_is_current = true;
  return mask;
}

void Matcher::accept(Token token) {
  state_->mask_is_current = false;
  state_->guard([&] { return state_->matcher.AcceptToken(token); });
}

const std::string& Matcher::problem() const { return state_->problem; }

// Made on first use: sorting a large vocabulary would delay every start.
struct Grammars::Compiler {
  std::once_flag made;
  std::optional<xgrammar::GrammarCompiler> compiler;
};

Grammars::Grammars(const Tokenizer& tokenizer)
    : tokenizer_(tokenizer), compiler_(std::make_unique<Compiler>()) {}

Grammars::~Grammars() = default;

Matcher Grammars::compile(const ReplyShape& shape) const {
  if (tokenizer_.stop_tokens().empty()) throw InputError("this model has no token with which to end a reply");
  std::call_once(compiler_->made, [&] {
    const xgrammar::TokenizerInfo vocabulary(tokenizer_.pieces(), xgrammar::VocabType::RAW, tokenizer_.size(),
                                             tokenizer_.stop_tokens());
    compiler_->compiler.emplace(vocabulary, 1, true, kCacheBytes);
  });
  try {
    xgrammar_warning.clear();
    const xgrammar::Grammar grammar = reply_grammar(shape);
    if (!xgrammar_warning.empty())
      throw InputError("the schema cannot be enforced whole: {}", xgrammar_warning);
    Matcher matcher(std::make_unique<Matcher::State>(
        Matcher::State{xgrammar::GrammarMatcher(compiler_->compiler->CompileGrammar(grammar)),
                       std::vector<std::uint32_t>(xgrammar::GetBitmaskSize(tokenizer_.size()))}));
    matcher.allowed();
    if (!matcher.problem().empty()) throw InputError("{}", matcher.problem());
    return matcher;
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    throw InputError("the schema is not valid: {}", error.what());
  }
}

}  // namespace millrace::text
