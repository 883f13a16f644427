#include "cluster/profile.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/csv.h"
#include "base/error.h"
#include "base/text.h"
#include "cluster/names.h"

namespace millrace::cluster {
namespace {

constexpr std::size_t kMaxRows = 10'000;
constexpr double kMaxSeconds = 1e5;
constexpr double kMaxCount = 1e9;
// Helix's simulator copies activations to the device at 4 GB/s and joins them at 5 GB/s.
constexpr double kHelixCopySecondsPerByte = 1 / 4e9 + 1 / 5e9;

constexpr std::pair<const char*, std::string Profile::*> kTexts[] = {{"model", &Profile::model},
                                                                     {"device", &Profile::device}};
constexpr std::pair<const char*, Curve Profile::*> kCurves[] = {{"decode", &Profile::decode},
                                                                {"prompt", &Profile::prompt},
                                                                {"embedding", &Profile::embedding},
                                                                {"head", &Profile::head}};
constexpr std::pair<const char*, double Profile::*> kTimes[] = {
    {"context_s_per_token", &Profile::context_s_per_token},
    {"prompt_context_s", &Profile::prompt_context_s},
    {"batch_overhead_s", &Profile::batch_overhead_s},
    {"copy_s_per_byte", &Profile::copy_s_per_byte}};

double in_range(double value, double low, double high, std::string_view place) {
  if (!(value >= low && value <= high))
    throw InputError("{}: {} is not between {} and {}", place, value, low, high);
  return value;
}

double number(const Json& value, double high, std::string_view place) {
  if (!value.is_number()) throw InputError("{}: expected a number, not {}", place, value.type_name());
  return in_range(value.get<double>(), 0, high, place);
}

void require_rows(const Json& value, std::size_t width, std::string_view place) {
  const auto is_row = [&](const Json& row) { return row.is_array() && row.size() == width; };
  if (!value.is_array() || value.size() > kMaxRows || !std::all_of(value.begin(), value.end(), is_row)) {
    throw InputError("{}: expected a list of at most {} rows of {} numbers", place, kMaxRows, width);
  }
}

void require_time(const Curve& curve, std::string_view place) {
  if (curve.empty() || curve.points().back().seconds <= 0) {
    throw InputError("{}: needs rows of tokens and time, the last with a time above zero", place);
  }
}

StageLimits limits_from(double kv_blocks, double prompts, double decodes, std::string_view place) {
  for (const double count : {kv_blocks, prompts, decodes}) {
    if (count != std::floor(count)) throw InputError("{}: {} is not a whole number", place, count);
  }
  return {static_cast<std::int64_t>(in_range(kv_blocks, 0, kMaxCount, place)),
          static_cast<int>(in_range(prompts, 1, 1e5, place)),
          static_cast<int>(in_range(decodes, 1, 1e5, place))};
}

Curve read_helix_curve(const fs::path& path) {
  Csv table(path);
  table.skip_titles();
  std::vector<Curve::Point> points;
  for (const Csv::Row& row : table.rows()) {
    const std::string place = table.place(row);
    if (row.cells.size() > 2) throw InputError("{}: expected two columns, tokens and milliseconds", place);
    if (points.size() == kMaxRows) throw InputError("{}: more than {} rows", place, kMaxRows);
    points.push_back({in_range(table.number(row, 0), 0, kMaxCount, place),
                      in_range(table.number(row, 1), 0, kMaxSeconds * 1e3, place) / 1e3});
  }
  Curve curve(std::move(points));
  require_time(curve, path.string());
  return curve;
}

std::vector<StageLimits> read_helix_limits(const fs::path& path) {
  Csv table(path);
  table.find_header({"kv_blocks"});
  const std::size_t layers = table.column({"layers"});
  const std::size_t blocks = table.column({"kv_blocks"});
  const std::size_t prompts = table.column({"prompt_max_requests"});
  const std::size_t decodes = table.column({"decode_max_tokens"});
  if (table.rows().empty()) throw InputError("{}: has no rows", path.string());
  std::vector<StageLimits> limits(table.rows().size());
  for (const Csv::Row& row : table.rows()) {
    const double count = table.number(row, layers);
    if (count < 1 || count > limits.size() || count != std::floor(count) ||
        limits[static_cast<std::size_t>(count) - 1].decode_max_tokens > 0) {
      throw InputError("{}: layer counts must run from 1 to {}, each once", table.place(row), limits.size());
    }
    limits[static_cast<std::size_t>(count) - 1] = limits_from(
        table.number(row, blocks), table.number(row, prompts), table.number(row, decodes), table.place(row));
  }
  return limits;
}

}  // namespace

Profile slowed(Profile profile, double factor) {
  for (Curve* curve : {&profile.decode, &profile.prompt, &profile.embedding, &profile.head}) {
    std::vector<Curve::Point> points = curve->points();
    for (Curve::Point& point : points) point.seconds *= factor;
    *curve = Curve(std::move(points));
  }
  for (double* seconds : {&profile.context_s_per_token, &profile.prompt_context_s, &profile.batch_overhead_s,
                          &profile.copy_s_per_byte})
    *seconds *= factor;
  return profile;
}

Json profile_to_json(const Profile& profile) {
  Json json = {{"version", kProfileVersion}};
  for (const auto& [key, field] : kTexts) json[key] = profile.*field;
  for (const auto& [key, field] : kCurves) {
    json[key] = Json::array();
    for (const Curve::Point& point : (profile.*field).points())
      json[key].push_back({point.tokens, point.seconds});
  }
  for (const auto& [key, field] : kTimes) json[key] = profile.*field;
  if (profile.jitter > 0) json["jitter"] = profile.jitter;
  for (const StageLimits& row : profile.limits) {
    json["limits"].push_back({row.kv_blocks, row.prompt_max_requests, row.decode_max_tokens});
  }
  return json;
}

Profile profile_from_json(const Json& json, std::string_view place) {
  if (!json.is_object() || json.value("version", Json()) != kProfileVersion) {
    throw InputError("{}: expected a profile with \"version\" {}", place, kProfileVersion);
  }
  std::vector<std::string> known = {"version", "limits"};
  const auto find = [&](const char* key) {
    known.emplace_back(key);
    return json.contains(key) ? &json[key] : nullptr;
  };
  const auto at = [&](const char* key) { return std::format("{}: {}", place, key); };
  Profile profile;
  for (const auto& [key, field] : kTexts) {
    const Json* value = find(key);
    if (value == nullptr) continue;
    if (!value->is_string()) throw InputError("{}: expected text", at(key));
    profile.*field = value->get<std::string>();
  }
  for (const auto& [key, field] : kCurves) {
    const Json* value = find(key);
    if (value == nullptr) continue;
    std::vector<Curve::Point> points;
    require_rows(*value, 2, at(key));
    for (const Json& row : *value) {
      points.push_back(
          {std::round(number(row[0], kMaxCount, at(key))), number(row[1], kMaxSeconds, at(key))});
    }
    profile.*field = Curve(std::move(points));
  }
  for (const auto& [key, field] : kTimes) {
    if (const Json* value = find(key)) profile.*field = number(*value, kMaxSeconds, at(key));
  }
  if (const Json* value = find("jitter")) profile.jitter = number(*value, kMaxJitter, at("jitter"));
  if (const Json* value = find("limits")) {
    require_rows(*value, 3, at("limits"));
    for (const Json& row : *value) {
      const auto cell = [&](int column) { return number(row[column], kMaxCount, at("limits")); };
      profile.limits.push_back(limits_from(cell(0), cell(1), cell(2), at("limits")));
    }
  }
  for (const auto& item : json.items()) require_known(item.key(), known, "key", place);
  require_time(profile.decode, at("decode"));
  require_time(profile.prompt, at("prompt"));
  return profile;
}

Profile read_profile(const fs::path& folder) {
  if (const auto own = find_entry(folder, kProfileFile)) {
    return profile_from_json(parse_json(read_text(*own), own->string()), own->string());
  }
  const auto decode = find_entry(folder, "decode_bs2time.csv");
  const auto prompt = find_entry(folder, "prompt_bs2time.csv");
  if (!decode || !prompt) {
    throw InputError("{}: expected {}, or both decode_bs2time.csv and prompt_bs2time.csv", folder.string(),
                     kProfileFile);
  }
  Profile profile{.device = folder.filename().string(),
                  .decode = read_helix_curve(*decode),
                  .prompt = read_helix_curve(*prompt),
                  .copy_s_per_byte = kHelixCopySecondsPerByte};
  if (const auto limits = find_entry(folder, "limits.csv")) profile.limits = read_helix_limits(*limits);
  return profile;
}

void write_profile(const fs::path& folder, const Profile& profile) {
  write_file(folder / kProfileFile, dump_json(profile_to_json(profile), 1) + "\n");
}

}  // namespace millrace::cluster
