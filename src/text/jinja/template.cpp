#include "text/jinja/template.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "text/jinja/expression.h"

namespace millrace::text::jinja {
namespace {

enum class Flow { kOn, kBreak, kContinue };
using Statement = std::function<Flow(Scope&, std::string& out)>;

constexpr double kMaxRenderSeconds = 10;

void check_time(const Run& run) {
  if (monotonic_seconds() > run.deadline_s) throw InputError("it ran for more than {} s", kMaxRenderSeconds);
}

}  // namespace

struct Template::Block {
  std::vector<std::pair<int, Statement>> statements;  // With their lines.

  Flow operator()(Scope& scope, std::string& out) const {
    const Nesting nesting(scope.run.depth);
    check_time(scope.run);
    for (const auto& [line, statement] : statements) {
      scope.run.line = line;
      if (const Flow flow = statement(scope, out); flow != Flow::kOn) return flow;
    }
    return Flow::kOn;
  }
};

namespace {

using Block = Template::Block;
using Kind = Lexeme::Kind;
using Names = std::vector<std::string>;

void bind_names(const Names& names, const Value& value, Scope& scope) {
  if (names.size() == 1) return scope.names.set(names[0], value);
  const List items = value.elements();
  if (items.size() != names.size())
    throw InputError("cannot unpack {} values into {} names", items.size(), names.size());
  for (std::size_t i = 0; i < names.size(); ++i) scope.names.set(names[i], items[i]);
}

Value loop_variable(const List& items, std::int64_t i) {
  const std::int64_t count = std::ssize(items);
  return Dict{{{"index0", i},
               {"index", i + 1},
               {"first", i == 0},
               {"last", i + 1 == count},
               {"length", count},
               {"revindex", count - i},
               {"revindex0", count - i - 1},
               {"previtem", i > 0 ? items[i - 1] : Value()},
               {"nextitem", i + 1 < count ? items[i + 1] : Value()}}};
}

struct Loop {
  Names names;
  Expression source;
  Expression filter;
  Block body;
  Block otherwise;

  Flow operator()(Scope& scope, std::string& out) const {
    List items = source(scope).elements();
    if (filter) {
      std::erase_if(items, [&](const Value& item) {
        check_time(scope.run);
        Scope inner{scope.run, &scope};
        bind_names(names, item, inner);
        return !filter(inner).truthy();
      });
    }
    for (std::int64_t i = 0; i < std::ssize(items); ++i) {
      Scope inner{scope.run, &scope};
      bind_names(names, items[i], inner);
      inner.names.set("loop", loop_variable(items, i));
      if (body(inner, out) == Flow::kBreak) break;
    }
    return items.empty() ? otherwise(scope, out) : Flow::kOn;
  }
};

// Its body sees its parameters and the template's outermost names.
struct Macro {
  std::vector<std::pair<std::string, Expression>> parameters;  // With their defaults, if any.
  Block body;

  Value call(Run& run, const Arguments& arguments) const {
    Scope inner{run, run.top};
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const auto& [name, fallback] = parameters[i];
      inner.names.set(name, arguments.get(i, name, fallback ? fallback(inner) : Value()));
    }
    std::string text;
    body(inner, text);
    return text;
  }
};

class Parser {
 public:
  explicit Parser(Lexer& lexer) : lexer_(lexer) {}

  // Reads statements until one of `enders`, whose name it leaves to be read.
  Block block(std::initializer_list<std::string_view> enders) {
    const Nesting nesting(depth_);
    Block result;
    for (;;) {
      const Lexeme& next = lexer_.take();
      if (next.kind == Kind::kEnd && enders.size() == 0) return result;
      if (next.kind == Kind::kEnd) throw InputError("'{}' is missing", *enders.begin());
      if (next.kind == Kind::kStatement) {
        if (std::ranges::any_of(enders, [&](auto ender) { return lexer_.sees(ender); })) return result;
        result.statements.emplace_back(next.line, statement());
      } else if (next.kind == Kind::kPrint) {
        result.statements.emplace_back(next.line, print(parse_expression(lexer_)));
        end_tag();
      } else {
        result.statements.emplace_back(next.line,
                                       print([text = Value(next.text)](const Scope&) { return text; }));
      }
    }
  }

 private:
  static Statement print(Expression value) {
    return [value = std::move(value)](Scope& scope, std::string& out) {
      append(out, to_text(value(scope)));
      return Flow::kOn;
    };
  }

  void end_tag() { lexer_.expect(Kind::kTagEnd, "the end of the tag"); }

  // From the end of the opening tag to the end of the closing one.
  Block closed_block(std::string_view ender) {
    end_tag();
    Block body = block({ender});
    lexer_.take();
    end_tag();
    return body;
  }

  // After a block that ended at `else` or at `ender`.
  Block else_block(std::string_view ender) {
    if (lexer_.take().text == "else") return closed_block(ender);
    end_tag();
    return {};
  }

  Names names() {
    const bool enclosed = lexer_.accept("(");
    Names all = {lexer_.expect(Kind::kName, "a name")};
    while (lexer_.accept(",")) all.push_back(lexer_.expect(Kind::kName, "a name"));
    if (enclosed) lexer_.expect(")");
    return all;
  }

  Statement statement() {
    const std::string keyword = lexer_.expect(Kind::kName, "a statement");
    if (keyword == "if") return branch();
    if (keyword == "for") return loop();
    if (keyword == "set") return assignment();
    if (keyword == "macro") return macro();
    if (keyword == "generation") return closed_block("endgeneration");  // Only marks text, for training.
    if (keyword != "break" && keyword != "continue")
      throw InputError("the statement '{}' is out of place or not supported", keyword);
    end_tag();
    return
        [flow = keyword == "break" ? Flow::kBreak : Flow::kContinue](Scope&, std::string&) { return flow; };
  }

  Statement branch() {
    std::vector<std::pair<Expression, Block>> branches;
    do {
      Expression condition = parse_expression(lexer_);
      end_tag();
      branches.emplace_back(std::move(condition), block({"endif", "elif", "else"}));
    } while (lexer_.accept("elif"));
    return [branches = std::move(branches), otherwise = else_block("endif")](Scope& scope, std::string& out) {
      for (const auto& [condition, body] : branches) {
        if (condition(scope).truthy()) return body(scope, out);
      }
      return otherwise(scope, out);
    };
  }

  Statement loop() {
    Loop result{names()};
    lexer_.expect("in");
    result.source = parse_expression(lexer_, false);
    if (lexer_.accept("if")) result.filter = parse_expression(lexer_);
    end_tag();
    result.body = block({"endfor", "else"});
    result.otherwise = else_block("endfor");
    return result;
  }

  Expression assigned_value() {
    if (lexer_.accept("=")) {
      Expression value = parse_expression(lexer_);
      end_tag();
      return value;
    }
    return [body = closed_block("endset")](const Scope& scope) {
      Scope inner{scope.run, &scope};
      std::string text;
      body(inner, text);
      return Value(std::move(text));
    };
  }

  Statement assignment() {
    Names targets = names();
    if (!lexer_.accept(".")) {
      return [targets = std::move(targets), value = assigned_value()](Scope& scope, std::string&) {
        bind_names(targets, value(scope), scope);
        return Flow::kOn;
      };
    }
    std::string field = lexer_.expect(Kind::kName, "a name");
    return
        [name = targets[0], field = std::move(field), value = assigned_value()](Scope& scope, std::string&) {
          const Value owner = scope.find(name);
          Value item = value(scope);
          if (!owner.is_dict() || !owner.dict().is_namespace)
            throw InputError("'{}' is not a namespace", name);
          if (item.is_dict() && item.dict().is_namespace) throw InputError("a namespace cannot hold another");
          owner.dict().set(field, std::move(item));
          return Flow::kOn;
        };
  }

  Statement macro() {
    std::string name = lexer_.expect(Kind::kName, "a name");
    auto result = std::make_shared<Macro>();
    lexer_.expect("(");
    while (!lexer_.accept(")")) {
      std::string parameter = lexer_.expect(Kind::kName, "a parameter");
      result->parameters.emplace_back(std::move(parameter),
                                      lexer_.accept("=") ? parse_expression(lexer_) : nullptr);
      if (!lexer_.sees(")")) lexer_.expect(",");
    }
    result->body = closed_block("endmacro");
    return [name = std::move(name), result](Scope& scope, std::string&) {
      scope.names.set(name, Value::callable([result, &run = scope.run](const Arguments& arguments) {
                        return result->call(run, arguments);
                      }));
      return Flow::kOn;
    };
  }

  Lexer& lexer_;
  int depth_ = 0;
};

}  // namespace

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  Lexer lexer;
  try {
    lexer.read(source);
    body_ = std::make_shared<const Block>(Parser(lexer).block({}));
  } catch (const InputError& error) {
    throw InputError("{}, line {}: {}", name_, lexer.line(), error.what());
  }
}

std::string Template::render(Dict variables) const {
  Run run{.deadline_s = monotonic_seconds() + kMaxRenderSeconds};
  Scope top{run, nullptr, std::move(variables)};
  run.top = &top;
  std::string text;
  try {
    (*body_)(top, text);
  } catch (const InputError& error) {
    throw InputError("{}, line {}: {}", name_, run.line, error.what());
  }
  return text;
}

}  // namespace millrace::text::jinja
