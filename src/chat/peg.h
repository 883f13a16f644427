#pragma once

#include <string>
#include <vector>

#include "chat-peg-parser.h"
#include "chat/parser.h"

// What this folder's files share about llama.cpp's reply parsers, which are parsing expression grammars
// (PEGs). Other folders cannot include it, since they do not see llama.cpp's own headers.
namespace millrace::chat {

using Arena = common_peg_arena;
using ParserId = common_peg_parser_id;
using Tags = common_chat_peg_builder;
using Delimiter = std::vector<common_trie::symbol>;

// The texts at which a parser of free text stops.
std::vector<Delimiter> delimiters_of(const common_peg_until_parser& until);
std::string spelling_of(const Arena& arena, common_trie::symbol symbol);

// The nodes of a Syntax that allows what the parser reads.
std::vector<Syntax::Node> describe_parser(const Arena& arena);

// Where a format writes each argument apart, lets the parser take arguments of any name. Gives the texts that
// end a name; there are none in a format that writes the arguments as one object.
std::vector<std::string> accept_any_argument_name(Arena& arena);

// Extracts the reasoning, text and tool calls from a parse tree.
Message message_of(common_chat_format format, const common_peg_parse_context& context,
                   const common_peg_parse_result& result);

}  // namespace millrace::chat
