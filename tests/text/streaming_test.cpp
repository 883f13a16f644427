// However a reply is cut into tokens, the client gets the same text and the same calls.
#include <gtest/gtest.h>

#include <algorithm>

#include "base/random.h"
#include "text/detokenizer.h"
#include "text/tool_calls.h"
#include "text/utf8.h"

namespace millrace::text {
namespace {

constexpr int kRounds = 3000;

std::string compose(Random& random, const std::vector<std::string>& parts, std::uint64_t most) {
  std::string text;
  for (auto count = random.below(most) + 1; count > 0; --count) text += parts[random.below(parts.size())];
  return text;
}

std::vector<std::string> cut(Random& random, std::string_view text) {
  std::vector<std::string> pieces;
  while (!text.empty()) {
    pieces.emplace_back(text.substr(0, random.below(6)));
    text.remove_prefix(pieces.back().size());
  }
  return pieces;
}

TEST(Detokenizer, GivesOnlyWholeCharactersAndEndsBeforeTheStop) {
  Random random(1);
  for (int round = 0; round < kRounds; ++round) {
    const std::string bytes = compose(random, {"a", "b", "é", "🙂", "\xF0\x9F", "\x80", "\xED\xA0\x80"}, 20);
    const std::string stop = compose(random, {"a", "b", "é", "🙂"}, 4);
    std::string expected;
    std::string rest = bytes;
    take_characters(rest, expected, true);

    Detokenizer detokenizer({stop});
    std::string text;
    for (const std::string& piece : cut(random, bytes)) {
      detokenizer.push(piece, text);
      ASSERT_TRUE(is_utf8(text));
    }
    detokenizer.finish(text);
    ASSERT_EQ(text, expected.substr(0, expected.find(stop)));
    ASSERT_EQ(detokenizer.stopped(), text != expected);
  }
}

TEST(Detokenizer, HoldsBackNoMoreThanItMust) {
  Detokenizer detokenizer({"END"});
  std::string text;
  detokenizer.push("the EN", text);
  EXPECT_EQ(text, "the ");
  detokenizer.push("GINE", text);
  EXPECT_EQ(text, "the ENGIN");
}

TEST(Utf8, ReplacesEachMaximalBadSequenceOnce) {
  std::string bytes = "a\xF1\x80\x80\xE1\x80\xC2\x62\x80\xC0\xAF";
  std::string text;
  take_characters(bytes, text, true);
  EXPECT_EQ(text, "a���b���");
}

std::pair<std::string, std::vector<std::string>> separate(ToolSyntax syntax,
                                                          const std::vector<std::string>& pieces) {
  ToolCallParser parser(syntax, {"f"});
  std::string text;
  std::vector<ToolCall> calls;
  for (const std::string& piece : pieces) parser.push(piece, text, calls);
  parser.finish(text);
  std::vector<std::string> arguments(calls.size());
  std::ranges::transform(calls, arguments.begin(), &ToolCall::arguments);
  return {text, arguments};
}

TEST(ToolCallParser, DoesNotDependOnTheCutsAndLosesNoText) {
  const std::string call = R"({"name": "f", "arguments": {"x": "\"}</tool_call>\\"}})";
  const std::vector<std::string> parts = {"<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[",    "]",  "{",
                                          "\"",          "\n",           "<tool",        "word", call, call};
  Random random(1);
  std::size_t found = 0;
  for (int round = 0; round < kRounds; ++round) {
    const std::string reply = compose(random, parts, 8);
    for (const ToolSyntax& syntax : {kTaggedCalls, kListedCalls, kBareCalls}) {
      const auto whole = separate(syntax, {reply});
      ASSERT_EQ(separate(syntax, cut(random, reply)), whole) << reply;
      ASSERT_TRUE(!whole.second.empty() || whole.first == reply) << reply;
      for (const std::string& arguments : whole.second) ASSERT_EQ(arguments, R"({"x":"\"}</tool_call>\\"})");
      found += whole.second.size();
    }
  }
  EXPECT_GT(found, 100);
}

}  // namespace
}  // namespace millrace::text
