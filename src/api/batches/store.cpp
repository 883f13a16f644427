#include "api/batches/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <cstring>
#include <ctime>

#include "api/events.h"
#include "api/http.h"
#include "base/error.h"

namespace millrace::api {
namespace {

using database::Statement;

constexpr int kBatchesVersion = 1;
// A file is its pieces in order. A batch has lines while it is open; their results then become pieces.
constexpr const char* kBatchesSchema = R"(
  CREATE TABLE objects(number INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB UNIQUE, kind INTEGER, user BLOB, record BLOB,
                       purpose BLOB, open INTEGER);
  CREATE INDEX by_user ON objects(kind, user, number);
  CREATE INDEX open_ones ON objects(open);
  CREATE TABLE pieces(file BLOB, number INTEGER, bytes BLOB, PRIMARY KEY(file, number));
  CREATE TABLE lines(batch BLOB, number INTEGER, custom_id BLOB, body BLOB, result BLOB, failed INTEGER,
                     PRIMARY KEY(batch, number));
)";
constexpr std::size_t kFilePieceBytes = 1 << 20;
constexpr std::int64_t kBatchesShown = 20;

// It also makes the database's file, so that only this user can read it.
std::shared_ptr<void> lock_for(const fs::path& path) {
  fs::create_directories(fs::absolute(path).parent_path());
  const int descriptor = open((path.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (descriptor < 0) throw Error("cannot write beside {}: {}", path.string(), std::strerror(errno));
  std::shared_ptr<void> lock(nullptr, [descriptor](void*) { close(descriptor); });
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw Error("another server is using {}; give each its own --batches", path.string());
  if (!fs::exists(path)) write_file(path, "", 0600);
  return lock;
}

Json file_record(const std::string& filename, const std::string& purpose, std::int64_t bytes,
                 const std::string& id) {
  return {{"id", id},
          {"object", "file"},
          {"bytes", bytes},
          {"created_at", std::time(nullptr)},
          {"filename", filename},
          {"purpose", purpose},
          {"status", "processed"},
          {"expires_at", nullptr}};
}

std::string result_line(std::string_view custom_id, Json response, Json error) {
  return dump_json({{"id", random_id("batch_req_")},
                    {"custom_id", custom_id},
                    {"response", std::move(response)},
                    {"error", std::move(error)}}) +
         '\n';
}

}  // namespace

BatchStore::BatchStore(const fs::path& path)
    : lock_(lock_for(path)), database_(path, kBatchesVersion, kBatchesSchema) {
  database_.run("PRAGMA synchronous = FULL");
}

void BatchStore::insert(Kind kind, const std::string& user, const Json& record, bool is_open) const {
  database_.run("INSERT INTO objects(id, kind, user, record, purpose, open) VALUES(?, ?, ?, ?, ?, ?)",
                record.value("id", ""), static_cast<int>(kind), user, dump_json(record),
                record.value("purpose", ""), is_open);
}

Json BatchStore::record_of(const std::string& id) const {
  Statement row(database_, "SELECT record FROM objects WHERE id = ?", id);
  return row.next() ? parse_json(row.bytes(0), database_.name()) : Json();
}

Json BatchStore::find(Kind kind, const std::string& user, const std::string& id) const {
  if (Statement(database_, "SELECT 1 FROM objects WHERE id = ? AND kind = ? AND user = ?", id,
                static_cast<int>(kind), user)
          .next())
    return record_of(id);
  throw Refusal(
      404, "not_found",
      std::format("This key has no {} '{}'.", kind == Kind::kFile ? "file" : "batch", id.substr(0, 100)));
}

Json BatchStore::list(Kind kind, const std::string& user, const Page& page) const {
  if (!page.after.empty()) std::ignore = find(kind, user, page.after);
  Statement rows(
      database_,
      std::format(
          "SELECT record FROM objects WHERE kind = ?1 AND user = ?2 AND (length(?3) = 0 OR purpose = ?3) "
          "AND (length(?4) = 0 OR number {} (SELECT number FROM objects WHERE id = ?4)) ORDER BY number {}",
          page.oldest_first ? '>' : '<', page.oldest_first ? "ASC" : "DESC"),
      static_cast<int>(kind), user, page.purpose, page.after);
  Json data = Json::array();
  bool has_more = false;
  while ((has_more = rows.next()) && std::ssize(data) < page.limit)
    data.push_back(parse_json(rows.bytes(0), database_.name()));
  return {{"object", "list"},
          {"data", data},
          {"first_id", data.empty() ? Json() : data.front()["id"]},
          {"last_id", data.empty() ? Json() : data.back()["id"]},
          {"has_more", has_more}};
}

Json BatchStore::add_file(const std::string& user, const std::string& filename, const std::string& purpose,
                          std::string_view bytes) {
  const std::string id = random_id("file-");
  Json record = file_record(filename, purpose, std::ssize(bytes), id);
  database_.transact([&] {
    insert(Kind::kFile, user, record, false);
    for (std::size_t at = 0; at < bytes.size(); at += kFilePieceBytes)
      database_.run("INSERT INTO pieces VALUES(?, ?, ?)", id, static_cast<std::int64_t>(at),
                    bytes.substr(at, kFilePieceBytes));
  });
  return record;
}

std::string BatchStore::content(const std::string& user, const std::string& id) const {
  std::string bytes;
  bytes.reserve(find(Kind::kFile, user, id)["bytes"]);
  for (Statement rows(database_, "SELECT bytes FROM pieces WHERE file = ? ORDER BY number", id); rows.next();)
    bytes += rows.bytes(0);
  return bytes;
}

void BatchStore::delete_file(const std::string& user, const std::string& id) {
  std::ignore = find(Kind::kFile, user, id);
  database_.transact([&] {
    database_.run("DELETE FROM objects WHERE id = ?", id);
    database_.run("DELETE FROM pieces WHERE file = ?", id);
  });
}

Json BatchStore::add_batch(const std::string& user, const Json& request, const BatchInput& input) {
  const std::string id = random_id("batch_");
  const bool runs = input.faults.empty();
  Json batch = {
      {"id", id}, {"object", "batch"}, {"model", input.model}, {"status", runs ? "in_progress" : "failed"}};
  batch.update(request);
  for (const char* key :
       {"errors", "output_file_id", "error_file_id", "in_progress_at", "expires_at", "finalizing_at",
        "completed_at", "failed_at", "expired_at", "cancelling_at", "cancelled_at"})
    batch[key] = nullptr;
  const std::int64_t now = std::time(nullptr);
  batch["created_at"] = now;
  batch[runs ? "in_progress_at" : "failed_at"] = now;
  batch["request_counts"] = {{"total", runs ? input.lines.size() : 0}, {"completed", 0}, {"failed", 0}};
  for (const auto& [line, code, message] : input.faults) {
    batch["errors"]["object"] = "list";
    batch["errors"]["data"].push_back(
        {{"code", code}, {"line", line > 0 ? Json(line) : Json()}, {"message", message}, {"param", nullptr}});
  }
  database_.transact([&] {
    insert(Kind::kBatch, user, batch, runs);
    for (const BatchLine& line : std::span(input.lines).first(runs ? input.lines.size() : 0))
      database_.run("INSERT INTO lines(batch, number, custom_id, body) VALUES(?, ?, ?, ?)", id, line.number,
                    line.custom_id, line.body);
  });
  return batch;
}

void BatchStore::finish(Json& batch, const char* status) const {
  const std::string id = batch["id"];
  const std::string user = [&] {
    Statement row(database_, "SELECT user FROM objects WHERE id = ?", id);
    return std::string(row.next() ? row.bytes(0) : "");
  }();
  for (const auto& [failed, kind] : {std::pair<int, std::string>{0, "output"}, {1, "error"}}) {
    const std::string file = random_id("file-");
    database_.run("INSERT INTO pieces SELECT ?, number, result FROM lines WHERE batch = ? AND failed = ?",
                  file, id, failed);
    Statement size(database_, "SELECT sum(length(bytes)) FROM pieces WHERE file = ?", file);
    if (!size.next() || size.integer(0) == 0) continue;
    insert(Kind::kFile, user,
           file_record(std::format("{}_{}.jsonl", id, kind), "batch_output", size.integer(0), file), false);
    batch[kind + "_file_id"] = file;
  }
  batch["status"] = status;
  batch[std::format("{}_at", status)] = std::time(nullptr);
  database_.run("DELETE FROM lines WHERE batch = ?", id);
  database_.run("UPDATE objects SET record = ?, open = 0 WHERE id = ?", dump_json(batch), id);
}

Json BatchStore::cancel(const std::string& user, const std::string& id) {
  Json batch = find(Kind::kBatch, user, id);
  if (batch["status"] == "cancelled") return batch;
  if (batch["status"] != "in_progress") throw Refusal(409, "batch_has_ended", "The batch has already ended.");
  const Json error = {{"code", "batch_cancelled"},
                      {"message", "The batch was cancelled before this request was answered."}};
  database_.transact([&] {
    for (Statement rows(database_, "SELECT number, custom_id FROM lines WHERE batch = ? AND result IS NULL",
                        id);
         rows.next();) {
      database_.run("UPDATE lines SET result = ?, failed = 1 WHERE batch = ? AND number = ?",
                    result_line(rows.bytes(1), nullptr, error), id, rows.integer(0));
    }
    batch["cancelling_at"] = std::time(nullptr);
    finish(batch, "cancelled");
  });
  return batch;
}

std::vector<BatchStore::Open> BatchStore::open_batches(int most) const {
  std::vector<Open> open;
  for (Statement rows(database_,
                      "SELECT user, record FROM objects WHERE open = 1 "
                      "ORDER BY row_number() OVER (PARTITION BY user ORDER BY number), number LIMIT ?",
                      most);
       rows.next();) {
    const Json batch = parse_json(rows.bytes(1), database_.name());
    open.push_back({batch["id"], std::string(rows.bytes(0)), batch["model"], batch["endpoint"]});
  }
  return open;
}

std::vector<BatchLine> BatchStore::unanswered(const std::string& batch, std::int64_t after,
                                              std::int64_t most) const {
  std::vector<BatchLine> lines;
  for (Statement rows(database_,
                      "SELECT number, body FROM lines WHERE batch = ? AND number > ? AND result IS NULL "
                      "ORDER BY number LIMIT ?",
                      batch, after, most);
       rows.next();)
    lines.push_back({rows.integer(0), {}, std::string(rows.bytes(1))});
  return lines;
}

void BatchStore::answer(const std::vector<Answer>& answers) {
  if (answers.empty()) return;
  database_.transact([&] {
    std::map<std::string, Json> touched;
    for (const auto& [id, line, status, body] : answers) {
      Statement row(database_,
                    "SELECT custom_id FROM lines WHERE batch = ? AND number = ? AND result IS NULL", id,
                    line);
      if (!row.next()) continue;
      const Json response = {
          {"status_code", status}, {"request_id", random_id("req_")}, {"body", Json::parse(body)}};
      database_.run("UPDATE lines SET result = ?, failed = ?, body = NULL WHERE batch = ? AND number = ?",
                    result_line(row.bytes(0), response, nullptr), status != 200, id, line);
      if (!touched.contains(id)) touched[id] = record_of(id);
      Json& count = touched[id]["request_counts"][status == 200 ? "completed" : "failed"];
      count = count.get<int>() + 1;
    }
    for (auto& [id, batch] : touched) {
      const Json counts = batch["request_counts"];
      database_.run("UPDATE objects SET record = ? WHERE id = ?", dump_json(batch), id);
      if (counts["total"] == counts["completed"].get<int>() + counts["failed"].get<int>())
        finish(batch, "completed");
    }
  });
}

Json BatchStore::overview() const {
  Json batches = Json::array();
  for (Statement rows(
           database_,
           "SELECT user, record FROM objects WHERE kind = ? ORDER BY open DESC, number DESC LIMIT ?",
           static_cast<int>(Kind::kBatch), kBatchesShown);
       rows.next();) {
    const Json batch = parse_json(rows.bytes(1), database_.name());
    batches.push_back({{"id", batch["id"]},
                       {"key", rows.bytes(0)},
                       {"model", batch["model"]},
                       {"status", batch["status"]},
                       {"request_counts", batch["request_counts"]}});
  }
  return batches;
}

}  // namespace millrace::api
