#include "text/jinja/expression.h"

#include <array>
#include <charconv>

#include "base/error.h"
#include "base/text.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace millrace::text::jinja {
namespace {

using Kind = Lexeme::Kind;

constexpr int kMaxNesting = 400;

// From the loosest binding to the tightest.
const std::array<std::vector<std::string_view>, 4> kArithmetic = {
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
const std::vector<std::string_view> kComparisons = {"==", "!=", "<", "<=", ">", ">=", "in"};

Expression constant(Value value) {
  return [value = std::move(value)](const Scope&) { return value; };
}

Expression negation(Expression inner) {
  return [inner = std::move(inner)](const Scope& scope) { return Value(!inner(scope).truthy()); };
}

Expression binary(std::string_view symbol, Expression left, Expression right) {
  return [symbol, left = std::move(left), right = std::move(right)](const Scope& scope) {
    const Nesting nesting(scope.run.depth);
    const Value first = left(scope);
    return apply_operator(symbol, first, right(scope));
  };
}

struct ArgumentList {
  std::vector<std::pair<std::string, Expression>> items;  // A positional one has no name.

  Arguments operator()(const Scope& scope) const {
    Arguments arguments;
    for (const auto& [name, value] : items) {
      if (name.empty()) {
        arguments.positional.push_back(value(scope));
      } else {
        arguments.named.set(name, value(scope));
      }
    }
    return arguments;
  }
};

// The name is looked up when it runs, so that a branch never taken may use what we lack.
Expression builtin(Builtin (*find)(std::string_view), std::string name, Expression self,
                   ArgumentList arguments) {
  return [find, name = std::move(name), self = std::move(self),
          arguments = std::move(arguments)](const Scope& scope) {
    const Nesting nesting(scope.run.depth);
    const Value subject = self(scope);
    return find(name)(subject, arguments(scope));
  };
}

// Recursive descent that builds a closure for each construct.
class ExpressionParser {
 public:
  explicit ExpressionParser(Lexer& lexer) : lexer_(lexer) {}

  Expression conditional() {
    const Nesting nesting(depth_);
    Expression then = logical(true);
    if (!lexer_.accept("if")) return then;
    Expression condition = logical(true);
    Expression otherwise = lexer_.accept("else") ? conditional() : constant({});
    return [then = std::move(then), condition = std::move(condition), otherwise = std::move(otherwise)](
               const Scope& scope) { return condition(scope).truthy() ? then(scope) : otherwise(scope); };
  }

  Expression logical(bool any) {
    Expression left = any ? logical(false) : comparison();
    if (!lexer_.accept(any ? "or" : "and")) return left;
    const Nesting nesting(depth_);
    return [any, left = std::move(left), right = logical(any)](const Scope& scope) {
      Value first = left(scope);
      return first.truthy() == any ? first : right(scope);
    };
  }

 private:
  std::string_view accept_any(const std::vector<std::string_view>& symbols) {
    for (const std::string_view symbol : symbols) {
      if (lexer_.accept(symbol)) return symbol;
    }
    return {};
  }

  Expression comparison() {
    if (lexer_.accept("not")) return negation(comparison());
    Expression left = arithmetic(0);
    std::string_view symbol = accept_any(kComparisons);
    if (symbol.empty() && lexer_.accept("not")) {
      lexer_.expect("in");
      symbol = "not in";
    }
    return symbol.empty() ? left : binary(symbol, std::move(left), arithmetic(0));
  }

  Expression arithmetic(std::size_t level) {
    if (level == kArithmetic.size()) return filtered(unary());
    Expression left = arithmetic(level + 1);
    for (auto symbol = accept_any(kArithmetic[level]); !symbol.empty();
         symbol = accept_any(kArithmetic[level]))
      left = binary(symbol, std::move(left), arithmetic(level + 1));
    return left;
  }

  Expression unary() {
    if (lexer_.accept("-")) return binary("-", constant(std::int64_t{0}), unary());
    return postfix(primary());
  }

  Expression filtered(Expression value) {
    for (;;) {
      if (lexer_.accept("|")) {
        std::string name = lexer_.expect(Kind::kName, "a filter");
        value = builtin(find_filter, std::move(name), std::move(value),
                        lexer_.accept("(") ? arguments() : ArgumentList());
      } else if (lexer_.accept("is")) {
        const bool negated = lexer_.accept("not");
        std::string name = lexer_.expect(Kind::kName, "a test");
        value = builtin(find_test, std::move(name), std::move(value), test_arguments());
        if (negated) value = negation(std::move(value));
      } else {
        return value;
      }
    }
  }

  ArgumentList test_arguments() {
    if (lexer_.accept("(")) return arguments();
    const Kind kind = lexer_.peek().kind;
    const bool keyword = lexer_.sees("and") || lexer_.sees("or") || lexer_.sees("else") || lexer_.sees("if");
    if (kind == Kind::kString || kind == Kind::kNumber || lexer_.sees("[") ||
        (kind == Kind::kName && !keyword))
      return {{{"", postfix(primary())}}};
    return {};
  }

  // Reads items separated by commas, up to and including `closer`.
  template <typename ReadItem>
  void separated(std::string_view closer, ReadItem read_item) {
    while (!lexer_.accept(closer)) {
      read_item();
      if (!lexer_.sees(closer)) lexer_.expect(",");
    }
  }

  ArgumentList arguments() {
    ArgumentList list;
    separated(")", [&] {
      std::string name;
      if (lexer_.sees("=", 1)) {
        name = lexer_.expect(Kind::kName, "a name");
        lexer_.take();
      }
      list.items.emplace_back(std::move(name), conditional());
    });
    return list;
  }

  Expression postfix(Expression value) {
    for (;;) {
      if (lexer_.accept(".")) {
        if (lexer_.peek().kind == Kind::kNumber) {
          value = indexed(std::move(value), number());
          continue;
        }
        std::string name = lexer_.expect(Kind::kName, "a name");
        value = lexer_.accept("(") ? builtin(find_method, std::move(name), std::move(value), arguments())
                                   : indexed(std::move(value), constant(std::move(name)));
      } else if (lexer_.accept("[")) {
        value = bracketed(std::move(value));
        lexer_.expect("]");
      } else if (lexer_.accept("(")) {
        value = [callee = std::move(value), given = arguments()](const Scope& scope) {
          const Nesting nesting(scope.run.depth);
          return callee(scope).function()(given(scope));
        };
      } else {
        return value;
      }
    }
  }

  static Expression indexed(Expression object, Expression key) {
    return [object = std::move(object), key = std::move(key)](const Scope& scope) {
      const Nesting nesting(scope.run.depth);
      return subscript(object(scope), key(scope));
    };
  }

  Expression bracketed(Expression object) {
    const auto bound = [&] {
      return lexer_.sees(":") || lexer_.sees("]") ? constant(nullptr) : conditional();
    };
    Expression start = bound();
    if (!lexer_.accept(":")) return indexed(std::move(object), std::move(start));
    Expression stop = bound();
    Expression step = lexer_.accept(":") ? bound() : constant(nullptr);
    return [object = std::move(object), start = std::move(start), stop = std::move(stop),
            step = std::move(step)](const Scope& scope) {
      return slice(object(scope), start(scope), stop(scope), step(scope));
    };
  }

  Expression number() {
    const std::string& text = lexer_.peek().text;
    std::int64_t integer = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), integer);
    const auto real = parse_number(text);
    if (!real) lexer_.unexpected("a number");
    const bool whole = error == std::errc() && end == text.data() + text.size();
    lexer_.take();
    return constant(whole ? Value(integer) : Value(*real));
  }

  Expression list(ArgumentList items, std::string_view closer) {
    separated(closer, [&] { items.items.emplace_back("", conditional()); });
    return [items = std::move(items)](const Scope& scope) { return Value(items(scope).positional); };
  }

  Expression dict() {
    std::vector<std::pair<Expression, Expression>> items;
    separated("}", [&] {
      Expression key = conditional();
      lexer_.expect(":");
      items.emplace_back(std::move(key), conditional());
    });
    return [items = std::move(items)](const Scope& scope) {
      Dict result;
      for (const auto& [key, value] : items) result.set(to_text(key(scope)), value(scope));
      return Value(std::move(result));
    };
  }

  Expression primary() {
    if (lexer_.peek().kind == Kind::kNumber) return number();
    if (lexer_.peek().kind == Kind::kString) {
      std::string text;
      while (lexer_.peek().kind == Kind::kString) text += lexer_.take().text;
      return constant(std::move(text));
    }
    if (lexer_.accept("[")) return list({}, "]");
    if (lexer_.accept("{")) return dict();
    if (lexer_.accept("(")) {
      if (lexer_.sees(")")) return list({}, ")");
      Expression inner = conditional();
      if (lexer_.accept(",")) return list({{{"", std::move(inner)}}}, ")");
      lexer_.expect(")");
      return inner;
    }
    std::string name = lexer_.expect(Kind::kName, "a value");
    if (name == "true" || name == "True") return constant(true);
    if (name == "false" || name == "False") return constant(false);
    if (name == "none" || name == "None") return constant(nullptr);
    return [name = std::move(name)](const Scope& scope) { return scope.find(name); };
  }

  Lexer& lexer_;
  int depth_ = 0;
};

}  // namespace

Nesting::Nesting(int& depth) : depth_(depth) {
  if (depth_ == kMaxNesting) throw InputError("it nests deeper than {} levels", kMaxNesting);
  ++depth_;
}

Value Scope::find(std::string_view name) const {
  for (const Scope* scope = this; scope != nullptr; scope = scope->outer) {
    if (const Value* value = scope->names.find(name)) return *value;
  }
  const Value* value = global_functions().find(name);
  return value != nullptr ? *value : Value();
}

Expression parse_expression(Lexer& lexer, bool conditional) {
  ExpressionParser parser(lexer);
  return conditional ? parser.conditional() : parser.logical(true);
}

}  // namespace millrace::text::jinja
