#include "text/arguments.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/text.h"
#include "text/utf8.h"

namespace millrace::text {
namespace {

using Form = chat::WrittenArgument::Form;

constexpr int kMostSwappedReadings = 6;

bool begins_structure(std::string_view text) { return text.starts_with('[') || text.starts_with('{'); }

// Whether `text` is, or with more text could become, a number, a constant, an array or an object.
bool may_be_literal(std::string_view text) {
  constexpr std::size_t kLongestConstant = 5;
  text = trim(text);
  return text.size() <= kLongestConstant || begins_structure(text) ||
         text.find_first_not_of("+-.0123456789Ee") == std::string_view::npos;
}

}  // namespace

ArgumentTyper::ArgumentTyper(const Json& schema, grammar::PythonSpellings python)
    : validator_(schema),
      python_(python),
      has_branches_(std::ranges::any_of(std::array{"anyOf", "oneOf", "allOf", "$ref"},
                                        [&](const char* keyword) { return schema.contains(keyword); })) {}

bool ArgumentTyper::fits_schema(const std::string& json) {
  const std::optional<Json> value = try_parse_json(json);
  return value && validator_.admits({}, *value);
}

std::string ArgumentTyper::json_of(const chat::ToolCall& call) {
  const auto with_swaps = [&](unsigned swapped) {
    ambiguous_ = 0;
    swapped_ = swapped;
    std::string json;
    write_members(call.written, false, call.is_whole, json);
    return json;
  };
  if (!call.is_whole) return has_branches_ ? "{" : with_swaps(0);
  std::string likeliest = with_swaps(0);
  const unsigned readings = has_branches_ ? 1U << std::min(ambiguous_, kMostSwappedReadings) : 1;
  for (unsigned swapped = 0; readings > 1 && swapped < readings; ++swapped) {
    if (std::string json = with_swaps(swapped); fits_schema(json)) return json;
  }
  return likeliest;
}

void ArgumentTyper::write_members(const std::vector<Argument>& members, bool as_array, bool is_whole,
                                  std::string& json) {
  json += as_array ? '[' : '{';
  for (std::size_t index = 0; index < members.size(); ++index) {
    const Argument& member = members[index];
    if (index > 0) json += ',';
    if (!as_array) json += json_string(member.name) + ':';
    path_.push_back(as_array ? grammar::Validator::Step(index) : member.name);
    write_value(member, json);
    path_.pop_back();
  }
  if (is_whole) json += as_array ? ']' : '}';
}

void ArgumentTyper::write_value(const Argument& argument, std::string& json) {
  if (argument.members.empty()) {
    json += argument.is_whole ? whole_value(argument) : beginning_of_value(argument);
    return;
  }
  const bool as_array = argument.members.front().name == "item" && may_be(Json::array());
  write_members(argument.members, as_array, argument.is_whole, json);
}

bool ArgumentTyper::may_be(const Json& example) { return validator_.admits_type_of(path_, example); }

std::string ArgumentTyper::whole_value(const Argument& argument) {
  const std::string_view text = trim(argument.text);
  const bool is_literal = argument.form == Form::kLiteral;
  if (!is_literal && !may_be_literal(text)) return json_string(argument.text);
  const bool may_be_string = may_be("");
  if (text.empty() && !may_be_string) {
    // A format that nests its tags writes nothing for an empty array, an empty object or null.
    for (const Json& empty : {Json::array(), Json::object(), Json()}) {
      if (may_be(empty)) return dump_json(empty);
    }
  }
  // A number or structure keeps the model's spelling, since parsing and printing it could round a number.
  std::string literal = chat::python_as_json(text);
  const std::optional<Json> value = try_parse_json(literal);
  std::string string = json_string(argument.text);
  if (!value) return string;
  if (is_literal) return literal;
  if (value->is_string()) return string;  // The quotes are part of the argument's text.
  if (!may_be_string) return literal;
  if (!validator_.admits(path_, *value)) return string;
  if (!validator_.admits(path_, argument.text)) return literal;

  // A template pads no value with spaces, and writes Python's constants only if `python_` says so. Text that
  // breaks either rule is more likely a string.
  const bool may_be_python = (value->is_null() && python_.of_null) ||
                             (value->is_boolean() && python_.of_booleans) ||
                             (value->is_structured() && python_.of_structures);
  const bool is_foreign = literal != text && !may_be_python;
  const bool seems_string = argument.form == Form::kString || text != argument.text || is_foreign;
  const bool is_swapped = ambiguous_ < kMostSwappedReadings && (swapped_ >> ambiguous_ & 1) != 0;
  ++ambiguous_;
  return seems_string != is_swapped ? string : literal;
}

std::string ArgumentTyper::beginning_of_value(const Argument& argument) {
  if (argument.form == Form::kLiteral) {
    const std::string_view text = argument.text;
    const bool is_long = begins_structure(text) || text.starts_with('"') || text.starts_with('\'');
    return is_long ? chat::python_as_json(text.substr(0, text.find_last_not_of('\\') + 1)) : "";
  }
  if (may_be_literal(argument.text)) {
    const auto is_possible = [&](const Json& example) { return may_be(example); };
    const std::array others = {Json(), Json(true), Json(0), Json::array(), Json::object()};
    if (!may_be("") || std::ranges::any_of(others, is_possible)) return "";
  }
  std::string json = "\"";
  append_escaped(json, argument.text);
  return json;
}

}  // namespace millrace::text
