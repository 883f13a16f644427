#include "sim/traces.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <span>

#include "base/csv.h"
#include "base/error.h"
#include "base/text.h"

namespace millrace::sim {
namespace {

constexpr double kMaxIntervals = 10'000'000;

// The rows, less the total that a spreadsheet may have under them.
std::span<const Csv::Row> records(const Csv& csv) {
  const std::span<const Csv::Row> rows = csv.rows();
  const std::string label = rows.empty() ? "" : lower(rows.back().cells.front());
  return label.starts_with("total") || label == "sum" ? rows.first(rows.size() - 1) : rows;
}

// Seconds from a plain number, or from a date and time such as 2023-11-16 18:15:46.68.
std::optional<double> parse_time(std::string_view text) {
  if (const auto seconds = parse_number(text)) return seconds;
  std::string whole = lower(text);
  std::erase(whole, '.');
  std::vector<double> parts;
  while (parts.size() < 6 && !text.empty()) {
    const std::size_t end = std::min(text.find_first_not_of("0123456789."), text.size());
    const auto part = parse_number(text.substr(0, end));
    if (!part || *part > 9999) return {};
    parts.push_back(*part);
    text = trim(text.substr(std::min(end + 1, text.size())));
  }
  if (parts.size() < 6) return {};
  if (const bool is_pm = whole.find("pm") != std::string::npos;
      is_pm || whole.find("am") != std::string::npos) {
    if (parts[3] < 1 || parts[3] > 12) return {};
    parts[3] = std::fmod(parts[3], 12) + (is_pm ? 12 : 0);
  }
  const auto date =
      std::chrono::year(static_cast<int>(parts[0])) / static_cast<int>(parts[1]) / static_cast<int>(parts[2]);
  if (!date.ok()) return {};
  const auto days = static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count());
  return ((days * 24 + parts[3]) * 60 + parts[4]) * 60 + parts[5];
}

std::vector<double> count_by_interval(const Csv& csv, std::size_t column) {
  std::vector<double> times;
  for (const Csv::Row& row : records(csv)) {
    const auto time = parse_time(csv.text(row, column));
    if (!time) {
      throw InputError("{}: '{}' is not a time; write seconds, or 2023-11-16 18:15:46", csv.place(row),
                       printable(csv.text(row, column)));
    }
    times.push_back(*time);
  }
  if (times.empty()) return {};
  const auto [first, last] = std::ranges::minmax(times);
  if ((last - first) / kArrivalIntervalS >= kMaxIntervals) {
    throw InputError("{}: the times span more than {} days", csv.place(csv.rows().front()),
                     std::floor(kMaxIntervals * kArrivalIntervalS / 86'400));
  }
  const auto interval = [&](double time) {
    return static_cast<std::size_t>((time - first) / kArrivalIntervalS);
  };
  std::vector<double> counts(interval(last) + 1);
  for (const double time : times) ++counts[interval(time)];
  return counts;
}

int tokens_in(const Csv& csv, const Csv::Row& row, std::size_t column, int least) {
  const double value = csv.number(row, column);
  if (value < least || value > kMaxRequestTokens || value != std::floor(value)) {
    throw InputError("{}: {} is not a whole number of tokens from {} to {}", csv.place(row), value, least,
                     kMaxRequestTokens);
  }
  return static_cast<int>(value);
}

}  // namespace

std::vector<Lengths> read_lengths(const fs::path& path) {
  const Csv::Names prompt_names = {"input_tokens", "prompt_tokens", "ContextTokens"};
  const Csv::Names output_names = {"output_tokens", "completion_tokens", "GeneratedTokens"};
  Csv csv(path);
  if (!csv.find_header(prompt_names)) {
    throw InputError("{}: there is no header row with input_tokens and output_tokens", path.string());
  }
  const std::size_t prompt = csv.column(prompt_names);
  const std::size_t output = csv.column(output_names);
  std::vector<Lengths> lengths;
  // A reply recorded as empty was a stop token, which still had to be computed.
  for (const Csv::Row& row : records(csv))
    lengths.push_back({tokens_in(csv, row, prompt, 1), std::max(1, tokens_in(csv, row, output, 0))});
  if (lengths.empty()) throw InputError("{}: there are no requests under the header", path.string());
  return lengths;
}

std::vector<Conversation> read_conversations(const fs::path& path, double scale) {
  Csv csv(path);
  if (!csv.find_header({"kept_tokens"})) {
    throw InputError(
        "{}: there is no header row with conversation, pause_s, prompt_tokens, kept_tokens and output_tokens",
        path.string());
  }
  const std::size_t name = csv.column({"conversation"});
  const std::size_t pause = csv.column({"pause_s"});
  const std::size_t prompt = csv.column({"prompt_tokens"});
  const std::size_t kept = csv.column({"kept_tokens"});
  const std::size_t output = csv.column({"output_tokens"});
  const auto scaled = [&](int tokens, int least) {
    return std::max(least, static_cast<int>(tokens / scale));
  };
  std::vector<Conversation> conversations;
  std::map<std::string, std::size_t> numbers;
  for (const Csv::Row& row : records(csv)) {
    Turn turn{csv.number(row, pause),
              {tokens_in(csv, row, prompt, 1), tokens_in(csv, row, output, 0)},
              tokens_in(csv, row, kept, 0)};
    if (turn.pause_s < 0) throw InputError("{}: the pause is below 0", csv.place(row));
    if (turn.new_tokens() < 0) throw InputError("{}: kept_tokens is more than prompt_tokens", csv.place(row));
    const std::size_t number = numbers.try_emplace(csv.text(row, name), numbers.size()).first->second;
    conversations.resize(numbers.size());
    Conversation& turns = conversations[number];
    turn.lengths = {scaled(turn.lengths.prompt_tokens, 1), scaled(turn.lengths.output_tokens, 1)};
    turn.kept_tokens =
        std::min(scaled(turn.kept_tokens, 0), turns.empty() ? 0 : turns.back().lengths.prompt_tokens);
    turns.push_back(turn);
  }
  if (conversations.empty()) throw InputError("{}: there are no turns under the header", path.string());
  return conversations;
}

std::vector<double> read_arrivals(const fs::path& path) {
  Csv csv(path);
  if (!csv.find_header({"requests", "TIMESTAMP"})) {
    throw InputError("{}: there is no header row with requests or TIMESTAMP", path.string());
  }
  std::vector<double> counts;
  if (const auto column = csv.find_column({"requests"})) {
    for (const Csv::Row& row : records(csv)) {
      counts.push_back(csv.number(row, *column));
      if (counts.back() < 0 || counts.back() > 1e9) {
        throw InputError("{}: {} is not a number of requests", csv.place(row), counts.back());
      }
    }
  } else {
    counts = count_by_interval(csv, csv.column({"TIMESTAMP"}));
  }
  if (std::reduce(counts.begin(), counts.end()) == 0)
    throw InputError("{}: no request arrives", path.string());
  return counts;
}

plan::Workload workload_of(const std::vector<Lengths>& lengths) {
  double prompt = 0;
  double output = 0;
  double resident = 0;
  for (const Lengths& one : lengths) {
    prompt += one.prompt_tokens;
    output += one.output_tokens;
    resident += one.output_tokens * (one.prompt_tokens + one.output_tokens / 2.0);
  }
  const auto count = static_cast<double>(lengths.size());
  return {prompt / count, output / count, resident / output};
}

}  // namespace millrace::sim
