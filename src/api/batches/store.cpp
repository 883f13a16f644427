#include "api/batches/store.h"

#include <nlohmann/json.hpp>

#include <ctime>

#include "api/events.h"
#include "base/error.h"
#include "base/log.h"

namespace millrace::api {
namespace {

using database::Statement;

// The size of a stored file's pieces. It is also about the most that one step of a deletion touches, so that
// the step's journal fits into the room set aside.
constexpr std::size_t kFilePieceBytes = 1 << 20;
constexpr std::size_t kBatchesShown = 20;

std::int64_t now() { return std::time(nullptr); }

Json file_record(const std::string& id, const std::string& filename, const std::string& purpose,
                 std::int64_t bytes, int lifetime_s) {
  return {{"id", id},
          {"object", "file"},
          {"bytes", bytes},
          {"created_at", now()},
          {"filename", filename},
          {"purpose", purpose},
          {"status", "processed"},
          {"expires_at", lifetime_s > 0 ? Json(now() + lifetime_s) : Json()}};
}

std::string results_file_of(const std::string& batch, bool failed) {
  return "file-" + batch.substr(std::string_view("batch_").size()) + (failed ? 'e' : 'o');
}

// Adds the usage in one line's answer, in whichever protocol, to the batch's.
void add_usage(Json& total, const Json& used) {
  const auto add = [&](const char* name, const char* older_name) {
    const Json::json_pointer place(name);
    const std::int64_t amount =
        used.value(place, used.value(Json::json_pointer(older_name), std::int64_t{0}));
    total[place] = (total.contains(place) ? total[place].get<std::int64_t>() : 0) + amount;
  };
  add("/input_tokens", "/prompt_tokens");
  add("/input_tokens_details/cached_tokens", "/prompt_tokens_details/cached_tokens");
  add("/output_tokens", "/completion_tokens");
  add("/output_tokens_details/reasoning_tokens", "/completion_tokens_details/reasoning_tokens");
  add("/total_tokens", "/total_tokens");
}

}  // namespace

BatchStore::BatchStore(const fs::path& path, std::string server) : file_(path), server_(std::move(server)) {}

BatchStore::Owner BatchStore::owner_of(const Caller& caller) {
  // An owner from version 1 of the file has no credential yet. Unauthenticated callers never take over a
  // key's files.
  const std::string heir_to = caller.credential == kAnybody ? "no server" : server_;
  const auto look_up = [&]() -> std::pair<std::optional<Owner>, bool> {
    Statement row(database_,
                  "SELECT id, credential IS ?2 AND server IS ?4 FROM owners WHERE name = ?1 AND "
                  "(credential = ?2 OR server = ?3 OR credential IS NULL) ORDER BY credential IS ?2 DESC",
                  caller.name, caller.credential, heir_to, server_);
    if (!row.next()) return {std::nullopt, false};
    return {Owner(row.bytes(0)), row.integer(1) != 0};
  };
  if (const auto [known, is_current] = look_up(); is_current) return *known;
  Owner owner;
  file_.shrink([&] {
    owner = look_up().first.value_or(random_id("owner-"));
    database_.run("REPLACE INTO owners VALUES(?, ?, ?, ?)", owner, caller.name, caller.credential, server_);
  });
  return owner;
}

void BatchStore::insert(Kind kind, const Owner& owner, const Json& record, State state) const {
  const Json& expires = record.at("expires_at");
  database_.run(
      "INSERT INTO objects(id, kind, user, record, purpose, state, expires) VALUES(?, ?, ?, ?, ?, ?, "
      "nullif(?, 0))",
      record.value("id", ""), static_cast<int>(kind), owner, dump_json(record), record.value("purpose", ""),
      state, expires.is_null() ? 0 : expires.get<std::int64_t>());
}

void BatchStore::update(const Json& record, State state) const {
  database_.run("UPDATE objects SET record = ?, state = ? WHERE id = ?", dump_json(record), state,
                record.value("id", ""));
}

Json BatchStore::record_of(const std::string& id) const {
  Statement row(database_, "SELECT record FROM objects WHERE id = ?", id);
  return row.next() ? parse_json(row.bytes(0), database_.name()) : Json();
}

std::vector<std::string> BatchStore::ids_in(State state) const {
  std::vector<std::string> ids;
  for (Statement rows(database_, "SELECT id FROM objects WHERE state = ?", state); rows.next();)
    ids.emplace_back(rows.bytes(0));
  return ids;
}

Json BatchStore::find(Kind kind, const Owner& owner, const std::string& id) const {
  if (database_.number("SELECT 1 FROM objects WHERE id = ? AND kind = ? AND user = ? AND state < ? AND "
                       "(expires IS NULL OR expires > ?)",
                       id, static_cast<int>(kind), owner, kBeingDeleted, now()) == 1)
    return record_of(id);
  throw Refusal(
      404, "not_found",
      std::format("This key has no {} '{}'.", kind == Kind::kFile ? "file" : "batch", id.substr(0, 100)));
}

Json BatchStore::list(Kind kind, const Owner& owner, const Page& page) const {
  // A deleted file keeps its number, so that a client can delete files while it pages through them.
  const std::int64_t after =
      database_.number("SELECT number FROM objects WHERE id = ? AND user = ?", page.after, owner);
  if (!page.after.empty() && after == 0) std::ignore = find(kind, owner, page.after);
  Statement rows(database_,
                 std::format("SELECT record FROM objects WHERE kind = ?1 AND user = ?2 AND state < ?5 AND "
                             "(expires IS NULL OR expires > ?6) AND (length(?3) = 0 OR purpose = ?3) AND "
                             "(?4 = 0 OR number {} ?4) ORDER BY number {}",
                             page.oldest_first ? '>' : '<', page.oldest_first ? "ASC" : "DESC"),
                 static_cast<int>(kind), owner, page.purpose, after, kBeingDeleted, now());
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

Json BatchStore::add_file(const Owner& owner, const std::string& filename, std::string_view bytes,
                          int lifetime_s) {
  const std::string id = random_id("file-");
  Json record = file_record(id, filename, "batch", std::ssize(bytes), lifetime_s);
  file_.grow([&] {
    insert(Kind::kFile, owner, record, kSettled);
    for (std::size_t at = 0; at < bytes.size(); at += kFilePieceBytes)
      database_.run("INSERT INTO pieces VALUES(?, ?, ?)", id, static_cast<std::int64_t>(at),
                    bytes.substr(at, kFilePieceBytes));
  });
  return record;
}

std::string BatchStore::read_on(const std::string& file, std::int64_t& next) const {
  std::string bytes;
  Statement rows(database_, "SELECT number, bytes FROM pieces WHERE file = ? AND number >= ? ORDER BY number",
                 file, next);
  while (bytes.size() < kFilePieceBytes && rows.next()) {
    next = rows.integer(0) + 1;
    bytes += rows.bytes(1);
  }
  return bytes;
}

void BatchStore::delete_file(const Owner& owner, const std::string& id) {
  std::ignore = find(Kind::kFile, owner, id);
  file_.shrink([&] { update({{"id", id}}, kBeingDeleted); });
  tidy();
}

void BatchStore::tidy() {
  const std::string expired = std::format("expires <= {} AND state = {}", now(), static_cast<int>(kSettled));
  if (database_.number("SELECT 1 FROM objects WHERE " + expired) == 1)
    file_.shrink([&] {
      database_.run("UPDATE objects SET state = ?, expires = NULL WHERE " + expired, kBeingDeleted);
    });
  for (const std::string& id : ids_in(kBeingDeleted)) {
    for (std::int64_t next = 0; !read_on(id, next).empty();)
      file_.shrink([&] { database_.run("DELETE FROM pieces WHERE file = ? AND number < ?", id, next); });
    file_.shrink([&] { update({{"id", id}}, kDeleted); });
  }
  for (const std::string& id : ids_in(kClosing)) close(id);
}

Json BatchStore::add_batch(const Owner& owner, const Json& request, const BatchInput& input) {
  const std::string id = random_id("batch_");
  const bool runs = input.faults.empty();
  Json batch = {
      {"id", id}, {"object", "batch"}, {"model", input.model}, {"status", runs ? "in_progress" : "failed"}};
  batch.update(request);
  for (const char* key :
       {"errors", "output_file_id", "error_file_id", "in_progress_at", "expires_at", "finalizing_at",
        "completed_at", "failed_at", "expired_at", "cancelling_at", "cancelled_at"})
    batch[key] = nullptr;
  batch["created_at"] = now();
  batch[runs ? "in_progress_at" : "failed_at"] = now();
  batch["request_counts"] = {{"total", runs ? input.lines.size() : 0}, {"completed", 0}, {"failed", 0}};
  add_usage(batch["usage"], Json::object());
  for (const BatchFault& fault : input.faults) add_error(batch, fault);
  file_.grow([&] {
    insert(Kind::kBatch, owner, batch, runs ? kOpen : kSettled);
    for (const BatchLine& line : std::span(input.lines).first(runs ? input.lines.size() : 0))
      database_.run("INSERT INTO lines(batch, number, custom_id, body) VALUES(?, ?, ?, ?)", id, line.number,
                    line.custom_id, line.body);
  });
  return batch;
}

// Moves a line's result into the batch's output or error file as a piece. Those files have no record until
// the batch ends.
void BatchStore::add_result(const std::string& batch, std::int64_t line, bool failed, const Json& response,
                            const Json& error) const {
  Statement row(database_, "DELETE FROM lines WHERE batch = ? AND number = ? RETURNING custom_id", batch,
                line);
  if (!row.next()) return;
  const Json result = {
      {"id", random_id("batch_req_")}, {"custom_id", row.bytes(0)}, {"response", response}, {"error", error}};
  database_.run("INSERT INTO pieces VALUES(?, ?, ?)", results_file_of(batch, failed), line,
                dump_json(result) + '\n');
}

void BatchStore::publish_results(Json& batch, bool failed) const {
  const std::string id = batch["id"];
  const std::string kind = failed ? "error" : "output";
  const std::string file = results_file_of(id, failed);
  const std::int64_t bytes = database_.number("SELECT sum(length(bytes)) FROM pieces WHERE file = ?", file);
  Statement owner(database_, "SELECT user FROM objects WHERE id = ?", id);
  if (bytes == 0 || !batch[kind + "_file_id"].is_null() || !owner.next()) return;
  const int lifetime_s = batch.value(Json::json_pointer("/output_expires_after/seconds"), 0);
  insert(Kind::kFile, Owner(owner.bytes(0)),
         file_record(file, std::format("{}_{}.jsonl", id, kind), "batch_output", bytes, lifetime_s),
         kSettled);
  batch[kind + "_file_id"] = file;
}

void BatchStore::finish(Json& batch, const char* status) const {
  for (const bool failed : {false, true}) publish_results(batch, failed);
  batch["status"] = status;
  batch[std::format("{}_at", status)] = now();
  update(batch, kSettled);
}

// The answers are handed over first, since a full disk may hold up the rest.
void BatchStore::begin_closing(const std::string& id, const std::optional<BatchFault>& fault) {
  file_.shrink([&] {
    Json batch = record_of(id);
    if (batch["status"] != "in_progress") return;
    batch["status"] = fault ? "finalizing" : "cancelling";
    batch[fault ? "finalizing_at" : "cancelling_at"] = now();
    if (fault) add_error(batch, *fault);
    publish_results(batch, false);
    update(batch, kClosing);
  });
  try {
    tidy();
  } catch (const Error& error) {
    log::warning("{}; the list of a batch's unanswered lines has to wait", error.what());
  }
}

void BatchStore::close(const std::string& batch_id) {
  const Json closing = record_of(batch_id);
  const bool is_cancelled = closing.at("status") == "cancelling";
  const Json error = {{"code", is_cancelled ? "batch_cancelled" : "batch_failed"},
                      {"message", std::format("The batch {} before this request was answered.",
                                              is_cancelled ? "was cancelled" : "failed")}};
  constexpr std::int64_t kLinesInStep = 2000;
  for (std::vector<BatchLine> lines; !(lines = unanswered(batch_id, 0, kLinesInStep)).empty();) {
    file_.shrink([&] {
      for (const BatchLine& line : lines) add_result(batch_id, line.number, true, nullptr, error);
    });
  }
  file_.shrink([&] {
    Json batch = record_of(batch_id);
    finish(batch, is_cancelled ? "cancelled" : "failed");
  });
}

Json BatchStore::cancel(const Owner& owner, const std::string& id) {
  Json batch = find(Kind::kBatch, owner, id);
  if (batch["status"] == "cancelled" || batch["status"] == "cancelling") return batch;
  if (batch["status"] != "in_progress") throw Refusal(409, "batch_has_ended", "The batch has already ended.");
  begin_closing(id, std::nullopt);
  return record_of(id);
}

void BatchStore::fail_batches_of(const std::string& model, const Gate& gate) {
  const BatchFault fault{0, "model_removed",
                         std::format("The model '{}' was removed from the server.", model)};
  for (const Open& open : claim_batches(gate, [&](const Open& batch) { return batch.model == model; }))
    begin_closing(open.id, fault);
}

void BatchStore::for_batches(const Gate& gate, const std::string& selection,
                             const std::function<bool(std::int64_t, const std::string&, Json)>& visit) const {
  Statement rows(database_,
                 "SELECT number, name, credential, server IS NULL OR server = ?, record FROM objects "
                 "JOIN owners ON owners.id = user WHERE kind = ? " +
                     selection,
                 server_, static_cast<int>(Kind::kBatch));
  while (rows.next()) {
    const std::string name(rows.bytes(1));
    const bool is_of_this_server = rows.integer(3) != 0;
    if (gate.knows(name, is_of_this_server ? std::nullopt : std::optional<std::string>(rows.bytes(2))) &&
        !visit(rows.integer(0), name, parse_json(rows.bytes(4), database_.name())))
      return;
  }
}

std::vector<BatchStore::Open> BatchStore::claim_batches(const Gate& gate,
                                                        const std::function<bool(const Open&)>& wants) const {
  std::vector<Open> claimed;
  const std::string selection =
      std::format("AND state = {} ORDER BY row_number() OVER (PARTITION BY user ORDER BY number), number",
                  static_cast<int>(kOpen));
  for_batches(gate, selection, [&](std::int64_t number, const std::string& user, const Json& batch) {
    const Open open{batch["id"], user, batch["model"], batch["endpoint"]};
    if (wants(open) && file_.claim(number)) claimed.push_back(open);
    return true;
  });
  return claimed;
}

std::vector<BatchLine> BatchStore::unanswered(const std::string& batch, std::int64_t after,
                                              std::int64_t most) const {
  std::vector<BatchLine> lines;
  std::size_t bytes = 0;
  Statement rows(database_,
                 "SELECT number, body FROM lines WHERE batch = ? AND number > ? ORDER BY number LIMIT ?",
                 batch, after, most);
  while (bytes < kFilePieceBytes && rows.next())
    bytes += lines.emplace_back(rows.integer(0), "", std::string(rows.bytes(1))).body.size();
  return lines;
}

void BatchStore::answer(const std::vector<Answer>& answers) {
  if (answers.empty()) return;
  file_.grow([&] {
    std::map<std::string, Json> touched;
    for (const auto& [id, line, status, text] : answers) {
      if (database_.number(
              "SELECT 1 FROM lines JOIN objects ON id = batch WHERE batch = ? AND lines.number = ? "
              "AND state = ?",
              id, line, kOpen) == 0)
        continue;
      const Json body = Json::parse(text);
      add_result(id, line, status != 200,
                 {{"status_code", status}, {"request_id", random_id("req_")}, {"body", body}}, nullptr);
      if (!touched.contains(id)) touched[id] = record_of(id);
      add_usage(touched[id]["usage"], body.value("usage", Json::object()));
      Json& count = touched[id]["request_counts"][status == 200 ? "completed" : "failed"];
      count = count.get<int>() + 1;
    }
    for (auto& [id, batch] : touched) {
      const bool is_done = database_.number("SELECT 1 FROM lines WHERE batch = ?", id) == 0;
      is_done ? finish(batch, "completed") : update(batch, kOpen);
    }
  });
}

Json BatchStore::overview(const Gate& gate) const {
  Json batches = Json::array();
  for_batches(gate, "ORDER BY state DESC, number DESC",
              [&](std::int64_t, const std::string& user, const Json& batch) {
                batches.push_back({{"id", batch["id"]},
                                   {"key", user},
                                   {"model", batch["model"]},
                                   {"status", batch["status"]},
                                   {"request_counts", batch["request_counts"]}});
                return batches.size() < kBatchesShown;
              });
  return batches;
}

}  // namespace millrace::api
