#include "api/batches/upload.h"

#include <nlohmann/json.hpp>

#include <format>
#include <unordered_map>

#include "api/fields.h"
#include "api/http.h"
#include "base/error.h"
#include "base/text.h"

namespace millrace::api {
namespace {

constexpr std::size_t kMostBatchLines = 100'000;
constexpr std::size_t kMostLineBytes = 8'000'000;
constexpr std::size_t kMostFaults = 20;
constexpr std::size_t kMostFormParts = 16;

// Returns one parameter of a header such as: form-data; name="file"; filename="a.jsonl"
std::string header_parameter(std::string_view header, const std::string& name) {
  const std::string plain = lower(header);
  for (const char* before : {"; ", ";"}) {
    const std::size_t at = plain.find(before + name + '=');
    if (at == std::string::npos) continue;
    const std::string_view rest = header.substr(header.find('=', at) + 1);
    return std::string(rest.starts_with('"') ? rest.substr(1, rest.find('"', 1) - 1)
                                             : rest.substr(0, rest.find_first_of("; \r")));
  }
  return {};
}

BatchLine read_line(std::string_view text, const std::string& endpoint, std::string& model,
                    const std::function<std::string(const std::string&)>& resolve) {
  if (text.size() > kMostLineBytes) throw InputError("it is longer than {} bytes", kMostLineBytes);
  Json json = parse_request_json(text, "its text");
  const Field line(&json, "");
  if (!json.is_object()) throw InputError("it is not a JSON object");
  if (lower(line["method"].text_or("POST")) != "post")
    line["method"].refuse("must be POST", "invalid_method");
  if (line["url"].text_or(endpoint) != endpoint)
    line["url"].refuse("must be the batch's endpoint, " + endpoint, "mismatched_endpoint");
  const Field body = line["body"];
  std::ignore = body.object();
  if (body["stream"].flag()) body["stream"].refuse("cannot be used in a batch");
  const std::string own = resolve(body["model"].text_or(""));
  if (model.empty()) model = own;
  if (own != model) body["model"].refuse("must be the same in every line", "mismatched_model");
  if (body["model"].text_or("").empty()) json["body"]["model"] = model;
  return {0, line["custom_id"].text(), dump_json(json["body"])};
}

}  // namespace

std::map<std::string, FormPart> read_form(std::string_view content_type, std::string_view body) {
  const auto refuse = [](const char* cause) {
    return Refusal(400, "invalid_form", std::format("An upload is multipart/form-data, and this {}.", cause));
  };
  const std::string boundary = header_parameter(content_type, "boundary");
  constexpr std::size_t kLongestBoundary = 70;
  if (boundary.empty() || boundary.size() > kLongestBoundary)
    throw refuse("has no boundary in its Content-Type");
  const std::string delimiter = "\r\n--" + boundary;
  std::size_t at = body.find(delimiter.substr(2));
  if (at == std::string::npos) throw refuse("has no part");
  at += delimiter.size() - 2;
  std::map<std::string, FormPart> parts;
  while (!body.substr(at).starts_with("--")) {
    const std::size_t end = body.find(delimiter, at);
    const std::size_t blank = body.substr(0, end).find("\r\n\r\n", at);
    if (end == std::string::npos || blank == std::string::npos) throw refuse("is cut short");
    if (parts.size() == kMostFormParts) throw refuse("has too many parts");
    const std::string_view head = body.substr(at, blank - at);
    parts[header_parameter(head, "name")] = {header_parameter(head, "filename"),
                                             body.substr(blank + 4, end - blank - 4)};
    at = end + delimiter.size();
  }
  return parts;
}

void add_error(Json& batch, const BatchFault& fault) {
  batch["errors"]["object"] = "list";
  batch["errors"]["data"].push_back({{"code", fault.code},
                                     {"line", fault.line > 0 ? Json(fault.line) : Json()},
                                     {"message", fault.message},
                                     {"param", nullptr}});
}

BatchInput read_batch_input(std::string bytes, const std::string& endpoint,
                            const std::function<std::string(const std::string&)>& resolve) {
  std::string text;
  try {
    text = text_of(std::move(bytes), "The input");
  } catch (const InputError& error) {
    return {.faults = {{0, "invalid_file", error.what()}}};
  }
  BatchInput input;
  std::unordered_map<std::string, std::int64_t> seen;
  std::int64_t number = 0;
  for (std::string_view rest = text; !rest.empty() && input.faults.size() < kMostFaults;) {
    const std::string_view row = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), row.size() + 1));
    ++number;
    if (trim(row).empty()) continue;
    if (input.lines.size() == kMostBatchLines)
      return {.faults = {{number, "too_many_lines",
                          std::format("A batch may have at most {} requests.", kMostBatchLines)}}};
    try {
      BatchLine& line = input.lines.emplace_back(read_line(row, endpoint, input.model, resolve));
      line.number = number;
      if (const auto [earlier, is_new] = seen.try_emplace(line.custom_id, number); !is_new)
        input.faults.push_back(
            {number, "duplicate_custom_id", std::format("Line {} has the same custom_id.", earlier->second)});
    } catch (const Refusal& refusal) {
      input.faults.push_back({number, refusal.code, refusal.what()});
    } catch (const InputError& error) {
      input.faults.push_back(
          {number, "invalid_json_line", std::format("The line is refused: {}.", error.what())});
    }
  }
  if (input.lines.empty() && input.faults.empty())
    input.faults.push_back({0, "empty_file", "The input has no request."});
  return input;
}

}  // namespace millrace::api
