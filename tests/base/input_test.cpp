#include <gmock/gmock.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/csv.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "base/units.h"

namespace millrace {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Files : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }
  fs::path saved(std::string_view bytes) {
    write_file(folder_ / "table.csv", bytes);
    return folder_ / "table.csv";
  }
  fs::path folder_ = fs::temp_directory_path() / std::format("millrace-base-{}", getpid());
};

TEST(Units, ReadsSizesRatesAndTimes) {
  EXPECT_EQ(parse_bytes("1.5 gb", "x"), 1'500'000'000);
  EXPECT_EQ(parse_bytes("2MiB", "x"), 2 << 20);
  EXPECT_EQ(parse_bytes_per_s("10Gbit/s", "x"), 1.25e9);
  EXPECT_EQ(parse_bytes_per_s("10GB/s", "x"), 1e10);
  EXPECT_DOUBLE_EQ(parse_seconds("50ms", "x"), 0.05);
}

TEST(Units, RefusesWhatItWouldHaveToGuess) {
  EXPECT_THAT([] { parse_bytes("8", "--memory"); },
              ThrowsMessage<InputError>(HasSubstr("--memory: \"8\" needs a unit")));
  EXPECT_THAT([] { parse_bytes_per_s("1Gb/s", "x"); }, ThrowsMessage<InputError>(HasSubstr("bits or bytes")));
  EXPECT_THROW(parse_seconds("-1s", "x"), InputError);
}

TEST(Text, SuggestsTheNearestName) { EXPECT_EQ(nearest("a10o", {"T4", "A100", "H100"}), "A100"); }

TEST(JsonText, LimitsDepthButNotBracketsInStrings) {
  EXPECT_THAT([] { parse_json(std::string(100, '['), "body"); },
              ThrowsMessage<InputError>(HasSubstr("nested")));
  EXPECT_TRUE(parse_json("\"\\\"" + std::string(100, '[') + "\"", "body").is_string());
}

TEST_F(Files, TextLosesItsBomAndCarriageReturns) {
  EXPECT_EQ(read_text(saved("\xef\xbb\xbfx\r\ny\rz")), "x\ny\nz");
  EXPECT_EQ(read_text(saved(std::string_view("\xff\xfex\0\xe9\0", 6))), "xé");
}

TEST_F(Files, AnUncommittedFileLeavesNothing) {
  AtomicFile(folder_ / "half").write("x");
  EXPECT_TRUE(fs::is_empty(folder_));
}

TEST_F(Files, CsvReadsASpreadsheetExport) {
  Csv csv(saved("My table, 2026\r\n\r\nMachine;Tokens per s\r\n\"a;b\";1,5\r\n;\r\nc;1,234\r\n"));
  ASSERT_TRUE(csv.find_header({"machine"}));
  ASSERT_EQ(csv.rows().size(), 2);
  EXPECT_EQ(csv.text(csv.rows()[0], 0), "a;b");
  EXPECT_EQ(csv.number(csv.rows()[0], csv.column({"tokens_per_s"})), 1.5);
  EXPECT_THAT([&] { return csv.number(csv.rows()[1], 1); },
              ThrowsMessage<InputError>(HasSubstr("table.csv:6")));
}

TEST_F(Files, CsvSkipsCommentsButNotErrorValues) {
  const Csv csv(saved("# Lengths\n1,2\n#N/A,4\n"));
  ASSERT_EQ(csv.rows().size(), 2);
  EXPECT_THAT([&] { return csv.number(csv.rows()[1], 0); }, ThrowsMessage<InputError>(HasSubstr("#N/A")));
}

}  // namespace
}  // namespace millrace
