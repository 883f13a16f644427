// llama.cpp builds a parser from each tool's schema, which then takes only the arguments that it understood,
// in one order and as one type. So it is shown a stand-in schema, and its parser is made to take any name.
// The arguments come out as text, and text/arguments.cpp gives them their types.
#include <algorithm>
#include <set>

#include "base/text.h"
#include "chat/peg.h"

namespace millrace::chat {
namespace {

constexpr std::string_view kAnyName = "any name";

bool is_stand_in_name(const Arena& arena, ParserId id) {
  const auto* atomic = std::get_if<common_peg_atomic_parser>(&arena.get(id));
  const auto* tag =
      atomic != nullptr ? std::get_if<common_peg_tag_parser>(&arena.get(atomic->child)) : nullptr;
  if (tag == nullptr || tag->tag != Tags::TOOL_ARG_NAME) return false;
  const auto* name = std::get_if<common_peg_literal_parser>(&arena.get(tag->child));
  return name != nullptr && name->literal.starts_with(kAnyName);
}

// Whether the markup between an argument's name and its value says, as some formats do, that the value is a
// string.
bool announces_string(std::string_view markup) {
  return std::ranges::any_of(std::array{R"(string="true")", R"("string")", ">string<", "CDATA["},
                             [&](const char* sign) { return markup.find(sign) != std::string_view::npos; });
}

// Leaves everything to llama.cpp's mapper, except for arguments that are written apart.
class ArgumentMapper final : public common_chat_peg_mapper {
 public:
  ArgumentMapper(common_chat_msg& message, const common_peg_parse_context& context)
      : common_chat_peg_mapper(message), context_(context) {}

  void map(const common_peg_ast_node& node) override {
    if (!node.tag.starts_with(Tags::TOOL_ARG) || node.tag == Tags::TOOL_ARGS)
      common_chat_peg_mapper::map(node);
    calls.resize(result.tool_calls.size());
    if (calls.empty()) return;
    if (node.tag == Tags::TOOL_CLOSE) calls.back().is_whole = true;
    if (node.tag != Tags::TOOL_ARG || node.start < read_until_) return;
    add_argument(node, calls.back().written);
    read_until_ = node.end;
  }

  std::vector<ToolCall> calls;

 private:
  // Adds the argument in `node`, but only once its value has begun.
  void add_argument(const common_peg_ast_node& node, std::vector<WrittenArgument>& arguments) {
    Reading reading{{.is_whole = !node.is_partial}};
    for (const common_peg_ast_id child : node.children) read_part(context_.ast.get(child), reading);
    if (reading.has_value || !reading.argument.members.empty())
      arguments.push_back(std::move(reading.argument));
  }

  // An argument whose nodes are still being read.
  struct Reading {
    WrittenArgument argument;
    std::size_t name_end = 0;
    bool has_value = false;
  };

  void read_part(const common_peg_ast_node& node, Reading& reading) {
    WrittenArgument& argument = reading.argument;
    if (node.tag == Tags::TOOL_ARG) return add_argument(node, argument.members);
    if (node.tag == Tags::TOOL_ARG_NAME && reading.name_end == 0) {
      argument.name = trim(node.sanitized_text());
      reading.name_end = node.end;
    } else if (node.tag == Tags::TOOL_ARG_VALUE || node.tag == Tags::TOOL_ARG_STRING_VALUE) {
      using Form = WrittenArgument::Form;
      reading.has_value = true;
      argument.text = node.sanitized_text();
      if (node.tag == Tags::TOOL_ARG_VALUE) {
        argument.form = Form::kLiteral;
      } else if (announces_string(context_.input.substr(reading.name_end, node.start - reading.name_end))) {
        argument.form = Form::kString;
      }
    } else {
      for (const common_peg_ast_id child : node.children) read_part(context_.ast.get(child), reading);
    }
  }

  const common_peg_parse_context& context_;
  std::size_t read_until_ = 0;  // Arguments that begin before this lie inside one that has been read.
};

}  // namespace

std::vector<std::string> accept_any_argument_name(Arena& arena) {
  std::set<ParserId> names;
  std::set<std::string> ends;
  for (ParserId id = 0; id < arena.size(); ++id) {
    const auto* sequence = std::get_if<common_peg_sequence_parser>(&arena.get(id));
    for (std::size_t at = 1; sequence != nullptr && at < sequence->children.size(); ++at) {
      const ParserId name = sequence->children[at - 1];
      const auto* end = std::get_if<common_peg_literal_parser>(&arena.get(sequence->children[at]));
      if (end == nullptr || !is_stand_in_name(arena, name)) continue;
      names.insert(name);
      ends.insert({end->literal, "\n"});
    }
  }
  if (ends.contains("=")) ends.insert({"(", ")", ","});  // Python's calls have no tag before a name.
  std::vector<std::string> listed(ends.begin(), ends.end());
  for (const ParserId name : names) {
    const ParserId tag = std::get<common_peg_atomic_parser>(arena.get(name)).child;
    arena.get(std::get<common_peg_tag_parser>(arena.get(tag)).child) =
        common_peg_until_parser{.matcher = common_trie(listed)};
  }
  return listed;
}

Message message_of(common_chat_format format, const common_peg_parse_context& context,
                   const common_peg_parse_result& result) {
  common_chat_msg found;
  ArgumentMapper mapper(found, context);
  if (format == COMMON_CHAT_FORMAT_PEG_GEMMA4) {
    common_chat_peg_gemma4_mapper(found).from_ast(context.ast, result);
  } else {
    mapper.from_ast(context.ast, result);
  }
  Message message{.content = std::move(found.content),
                  .reasoning = std::move(found.reasoning_content),
                  .calls = std::move(mapper.calls)};
  message.calls.resize(found.tool_calls.size());
  for (std::size_t i = 0; i < message.calls.size(); ++i) {
    message.calls[i].name = std::move(found.tool_calls[i].name);
    message.calls[i].arguments = std::move(found.tool_calls[i].arguments);
  }
  return message;
}

std::string python_as_json(std::string_view literal) {
  common_chat_msg unused;
  return common_chat_peg_mapper(unused).normalize_container_value(std::string(literal));
}

}  // namespace millrace::chat

// Replaces llama.cpp's function; see cmake/llama.cmake. The stand-in has one argument that is text and one
// that is JSON. Arrays and objects keep their names, so that a closing tag inside one of their strings ends
// nothing.
common_json common_chat_tool_parameters(const common_json& function) {
  using millrace::chat::kAnyName;
  const auto member = [](const common_json& object, const char* key) {
    return object.is_object() && object.contains(key) ? object.at(key) : common_json();
  };
  common_json properties = common_json::object();
  if (const common_json declared = member(member(function, "parameters"), "properties");
      declared.is_object()) {
    for (const auto& property : declared.items()) {
      const common_json type = member(property.value(), "type");
      if (type == "array" || type == "object") properties[property.key()] = common_json{{"type", type}};
    }
  }
  properties[std::string(kAnyName) + " for text"] = common_json{{"type", "string"}};
  properties[std::string(kAnyName) + " for JSON"] = common_json{{"type", "number"}};
  return common_json{{"type", "object"}, {"properties", properties}};
}
