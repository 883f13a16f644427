#include "api/batches/routes.h"

#include <nlohmann/json.hpp>

#include "api/fields.h"
#include "base/error.h"
#include "base/text.h"

namespace millrace::api {
namespace {

using Kind = BatchStore::Kind;
using Owner = BatchStore::Owner;

constexpr std::size_t kMostMetadataBytes = 16'000;

BatchStore::Page page_of(const HttpHead& head, int usual_limit) {
  constexpr int kLongestPage = 10'000;
  const std::string limit = head.parameter("limit");
  const double count = limit.empty() ? usual_limit : parse_number(limit).value_or(0);
  if (const std::string order = head.parameter("order"); !order.empty() && order != "asc" && order != "desc")
    Field(nullptr, "order").refuse("must be asc or desc");
  if (count < 1 || count > kLongestPage)
    Field(nullptr, "limit").refuse(std::format("must be from 1 to {}", kLongestPage));
  return {head.parameter("after"), static_cast<std::int64_t>(count), head.parameter("order") == "asc",
          head.parameter("purpose")};
}

// Reads a file's lifetime in seconds, within OpenAI's bounds. Returns 0 if the client asks for none.
int read_lifetime(const Field& expires_after) {
  constexpr int kHourS = 3600;
  if (!expires_after) return 0;
  if (expires_after["anchor"].text() != "created_at") expires_after["anchor"].refuse("must be created_at");
  std::ignore = expires_after["seconds"].json();
  return expires_after["seconds"].integer(0, kHourS, 30 * 24 * kHourS);
}

Json upload(const BatchCall& call, BatchStore& store, const Owner& owner) {
  const std::map<std::string, FormPart> form = read_form(call.head.content_type, call.body);
  if (!form.contains("file")) Field(nullptr, "file").refuse("is missing");
  if (!form.contains("purpose") || form.at("purpose").bytes != "batch")
    Field(nullptr, "purpose").refuse("must be batch");
  Json expires_after;
  for (const auto& [name, part] : form) {
    const std::string_view text = part.bytes.substr(0, 100);
    if (name == "expires_after") expires_after = try_parse_json(text).value_or(text);
    if (name == "expires_after[anchor]") expires_after = Json{{"anchor", text}};
    if (name == "expires_after[seconds]" && !expires_after.is_object()) expires_after = Json::object();
    if (name == "expires_after[seconds]") expires_after["seconds"] = parse_number(text).value_or(0);
  }
  constexpr std::size_t kLongestName = 255;
  return store.add_file(owner, form.at("file").filename.substr(0, kLongestName), form.at("file").bytes,
                        read_lifetime(Field(&expires_after, "expires_after")));
}

Json create_batch(const BatchCall& call, BatchStore& store, const Owner& owner) {
  const Json json = parse_body(call.body);
  const Field body(&json, "");
  const std::string endpoint = body["endpoint"].text();
  std::ignore = call.resolve(endpoint, "");
  const Json metadata = body["metadata"] ? body["metadata"].object() : Json();
  if (dump_json(metadata).size() > kMostMetadataBytes)
    body["metadata"].refuse(std::format("may take at most {} bytes", kMostMetadataBytes));
  const std::string file = body["input_file_id"].text();
  Json request = {{"endpoint", endpoint},
                  {"input_file_id", file},
                  {"completion_window", body["completion_window"].text_or("24h").substr(0, 16)},
                  {"metadata", metadata}};
  if (const int lifetime_s = read_lifetime(body["output_expires_after"]); lifetime_s > 0)
    request["output_expires_after"] = {{"anchor", "created_at"}, {"seconds", lifetime_s}};
  const std::size_t size = store.find(Kind::kFile, owner, file)["bytes"];
  if (size > call.largest_input) body["input_file_id"].refuse("names a file that is too large for a batch");
  std::string bytes;
  std::int64_t next = 0;
  for (std::string piece; !(piece = store.read_on(file, next)).empty();) bytes += piece;
  return store.add_batch(
      owner, request, read_batch_input(std::move(bytes), endpoint, std::bind_front(call.resolve, endpoint)));
}

// An open batch that cannot go on says why among its errors, for as long as that lasts.
Json with_obstacle(Json object, const BatchRunner::Obstacles& obstacles) {
  if (object["status"] != "in_progress") return object;
  if (const std::string obstacle = obstacles.of(object["id"], object["model"]); !obstacle.empty())
    add_error(object, {0, "waiting", std::format("The batch is waiting: {}.", obstacle)});
  return object;
}

void send_file(Exchange& exchange, BatchRunner& runner, const std::weak_ptr<Exchange>& same,
               const std::string& id, std::int64_t bytes) {
  exchange.download(
      bytes, [&runner, same, id, next = std::make_shared<std::int64_t>(0)](const Exchange::TakePiece& take) {
        runner.use_store(same.lock(), [id, next, take](BatchStore& store) {
          return [take, piece = store.read_on(id, *next)](Exchange&) { take(piece); };
        });
      });
}

}  // namespace

bool is_batch_route(std::string_view path) {
  return std::ranges::any_of(std::array{kFilesPath, kBatchesPath}, [&](std::string_view root) {
    return path.starts_with(root) && (path.size() == root.size() || path[root.size()] == '/');
  });
}

void answer_batch_route(BatchCall call, BatchRunner& runner, const std::shared_ptr<Exchange>& exchange) {
  // The path's steps are "", "v1", the collection, and perhaps an id and an action.
  const std::vector<std::string_view> steps = split(call.head.path, '/');
  const Kind kind = steps[2] == "files" ? Kind::kFile : Kind::kBatch;
  const std::string id = steps.size() > 3 ? percent_decoded(steps[3]) : "";
  const std::string route =
      std::format("{} {}{}{}", call.head.method == "HEAD" ? "GET" : call.head.method, steps[2],
                  id.empty() ? "" : "/ID", steps.size() > 4 ? "/" + std::string(steps[4]) : "");
  const Caller caller = call.caller;
  const auto answer = [&](std::function<Json(BatchStore&, const Owner&)> work) {
    runner.use_store(exchange, [caller, work = std::move(work)](BatchStore& store) {
      return [body = dump_json(work(store, store.owner_of(caller)))](Exchange& to) {
        to.respond(200, kJson, body);
      };
    });
    if (route.starts_with("POST batches")) runner.refill();
  };
  if (route == "GET files" || route == "GET batches") {
    const BatchStore::Page page = page_of(call.head, kind == Kind::kFile ? 10'000 : 20);
    answer([=, obstacles = runner.obstacles()](BatchStore& store, const Owner& owner) {
      Json list = store.list(kind, owner, page);
      for (Json& object : list["data"]) object = with_obstacle(std::move(object), obstacles);
      return list;
    });
  } else if (route == "GET files/ID" || route == "GET batches/ID") {
    answer([=, obstacles = runner.obstacles()](BatchStore& store, const Owner& owner) {
      return with_obstacle(store.find(kind, owner, id), obstacles);
    });
  } else if (route == "POST files" || route == "POST batches") {
    answer(std::bind_front(kind == Kind::kFile ? upload : create_batch, std::move(call)));
  } else if (route == "GET files/ID/content") {
    runner.use_store(exchange, [&runner, same = std::weak_ptr(exchange), caller, id](BatchStore& store) {
      const std::int64_t bytes = store.find(Kind::kFile, store.owner_of(caller), id)["bytes"];
      return [=, &runner](Exchange& to) { send_file(to, runner, same, id, bytes); };
    });
  } else if (route == "DELETE files/ID") {
    answer([=](BatchStore& store, const Owner& owner) {
      store.delete_file(owner, id);
      return Json{{"id", id}, {"object", "file"}, {"deleted", true}};
    });
  } else if (route == "POST batches/ID/cancel") {
    answer([=](BatchStore& store, const Owner& owner) { return store.cancel(owner, id); });
  } else {
    throw Refusal(405, "method_not_allowed",
                  std::format("There is no route {}.", printable(route.substr(0, 100))));
  }
}

}  // namespace millrace::api
