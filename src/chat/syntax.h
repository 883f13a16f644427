#pragma once

#include <string>
#include <utility>
#include <vector>

namespace millrace::chat {

// How a model writes its reply, as llama.cpp's parser for its template expects it. The reply follows the text
// with which the template opens it, and that text is part of the syntax.
struct Syntax {
  enum class Kind {
    kSequence,
    kChoice,
    kRepeat,     // Its child, from `least` to `most` times.
    kText,       // The literal `text`, spelled in any tokens.
    kToken,      // One added token, which `text` spells.
    kCharacter,  // One of `ranges`.
    kSpace,      // Any white space.
    kUntil,      // Text that holds none of its children.
    kJson,       // Any JSON value.
    kLookahead,  // Consumes no text, and marks a place where something else must follow.
  };
  enum class Role {
    kNone,
    kReasoning,
    kContent,
    kToolName,
    kArguments,
    kArgument,
    kArgumentName,
    kValue,        // An argument's value, as JSON.
    kStringValue,  // An argument's string value, without quotes or escapes.
    kTolerated,    // A careless spelling, which may lose a line break at the edge of a string.
  };
  struct Node {
    Kind kind = Kind::kSequence;
    Role role = Role::kNone;
    std::vector<int> children;
    std::string text;
    std::vector<std::pair<char32_t, char32_t>> ranges;
    int least = 0;
    int most = -1;  // -1 means no limit.
  };

  std::vector<Node> nodes;  // The first node is the root.
  std::string quote;  // If set, arguments are like JSON, but with bare keys and this token around strings.
  // In a format that writes each argument apart, the texts that end an argument's name.
  std::vector<std::string> name_ends;
  bool nests_arguments = false;  // The members of arrays and objects have tags of their own too.
};

}  // namespace millrace::chat
