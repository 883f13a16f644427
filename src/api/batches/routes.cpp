#include "api/batches/routes.h"

#include <nlohmann/json.hpp>

#include "api/fields.h"
#include "base/error.h"
#include "base/text.h"

namespace millrace::api {
namespace {

using Kind = BatchStore::Kind;

constexpr std::size_t kMostMetadataBytes = 16'000;

BatchStore::Page page_of(const HttpHead& head, int usual_limit) {
  constexpr int kLongestPage = 10'000;
  const std::string limit = head.parameter("limit");
  const double count = limit.empty() ? usual_limit : parse_number(limit).value_or(0);
  if (count < 1 || count > kLongestPage)
    Field(nullptr, "limit").refuse(std::format("must be from 1 to {}", kLongestPage));
  return {head.parameter("after"), static_cast<std::int64_t>(count), head.parameter("order") == "asc",
          head.parameter("purpose")};
}

Json upload(const BatchCall& call, BatchStore& store) {
  const std::map<std::string, FormPart> form = read_form(call.head.content_type, call.body);
  if (!form.contains("file")) Field(nullptr, "file").refuse("is missing");
  if (!form.contains("purpose") || form.at("purpose").bytes != "batch")
    Field(nullptr, "purpose").refuse("must be batch");
  constexpr std::size_t kLongestName = 255;
  return store.add_file(call.user, form.at("file").filename.substr(0, kLongestName), "batch",
                        form.at("file").bytes);
}

Json create_batch(const BatchCall& call, BatchStore& store) {
  Json json;
  try {
    json = parse_request_json(call.body, "The request body");
  } catch (const InputError& error) {
    throw Refusal(400, "invalid_request", std::format("The request is refused: {}.", error.what()));
  }
  const Field body(&json, "");
  const std::string endpoint = body["endpoint"].text();
  std::ignore = call.resolve(endpoint, "");
  const Json metadata = body["metadata"] ? body["metadata"].object() : Json();
  if (dump_json(metadata).size() > kMostMetadataBytes)
    body["metadata"].refuse(std::format("may take at most {} bytes", kMostMetadataBytes));
  const std::string file = body["input_file_id"].text();
  return store.add_batch(
      call.user,
      {{"endpoint", endpoint},
       {"input_file_id", file},
       {"completion_window", body["completion_window"].text_or("24h").substr(0, 16)},
       {"metadata", metadata}},
      read_batch_input(store.content(call.user, file), endpoint, std::bind_front(call.resolve, endpoint)));
}

}  // namespace

bool is_batch_route(std::string_view path) {
  return std::ranges::any_of(std::array{kFilesPath, kBatchesPath}, [&](std::string_view root) {
    return path.starts_with(root) && (path.size() == root.size() || path[root.size()] == '/');
  });
}

void answer_batch_route(BatchCall call, BatchRunner& runner, const std::shared_ptr<Exchange>& exchange) {
  // "", "v1", the collection, and perhaps an id and an action.
  const std::vector<std::string_view> steps = split(call.head.path, '/');
  const Kind kind = steps[2] == "files" ? Kind::kFile : Kind::kBatch;
  const std::string id = steps.size() > 3 ? percent_decoded(steps[3]) : "";
  const std::string route =
      std::format("{} {}{}{}", call.head.method == "HEAD" ? "GET" : call.head.method, steps[2],
                  id.empty() ? "" : "/ID", steps.size() > 4 ? "/" + std::string(steps[4]) : "");
  const std::string user = call.user;
  const auto answer = [&](auto work) {
    runner.answer_with(exchange, kJson,
                       [work = std::move(work)](BatchStore& store) { return dump_json(work(store)); });
  };
  if (route == "GET files" || route == "GET batches") {
    const BatchStore::Page page = page_of(call.head, kind == Kind::kFile ? 10'000 : 20);
    answer([=](BatchStore& store) { return store.list(kind, user, page); });
  } else if (route == "GET files/ID" || route == "GET batches/ID") {
    answer([=](BatchStore& store) { return store.find(kind, user, id); });
  } else if (route == "POST files" || route == "POST batches") {
    answer(std::bind_front(kind == Kind::kFile ? upload : create_batch, std::move(call)));
  } else if (route == "GET files/ID/content") {
    runner.answer_with(exchange, "application/octet-stream",
                       [=](BatchStore& store) { return store.content(user, id); });
  } else if (route == "DELETE files/ID") {
    answer([=](BatchStore& store) {
      store.delete_file(user, id);
      return Json{{"id", id}, {"object", "file"}, {"deleted", true}};
    });
  } else if (route == "POST batches/ID/cancel") {
    answer([=](BatchStore& store) { return store.cancel(user, id); });
  } else {
    throw Refusal(405, "method_not_allowed",
                  std::format("There is no route {}.", printable(route.substr(0, 100))));
  }
}

}  // namespace millrace::api
