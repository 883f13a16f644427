// However a reply is cut into tokens, the client gets the same text.
#include <gtest/gtest.h>

#include <algorithm>

#include "base/random.h"
#include "text/detokenizer.h"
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

}  // namespace
}  // namespace millrace::text
