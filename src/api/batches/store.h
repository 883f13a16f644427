#pragma once

#include "api/batches/store_file.h"
#include "api/batches/upload.h"
#include "api/gate.h"

namespace millrace::api {

// Uploads, batches and their results, each of which has one owner. Whatever a call changes is on the disk
// when it returns. Objects are as OpenAI's API has them. One thread may use it; calls throw Refusal for what
// is not there, and Error if the disk fails.
class BatchStore {
 public:
  enum class Kind { kFile, kBatch };
  struct Page {
    std::string after;
    std::int64_t limit = 0;
    bool oldest_first = false;
    std::string purpose;
  };
  struct Open {
    std::string id;
    std::string user;  // Its owner's name.
    std::string model;
    std::string endpoint;
  };
  struct Answer {
    std::string batch;
    std::int64_t line = 0;
    int status = 0;
    std::string body;
  };
  using Owner = std::string;

  // `server` is where this server listens, which tells it from others that use the same file.
  BatchStore(const fs::path& path, std::string server);

  // A caller is an owner that has its name and either its credential or its server. So a key may be replaced,
  // and a server may move, but two servers with different keys share nothing.
  [[nodiscard]] Owner owner_of(const Caller& caller);

  [[nodiscard]] Json find(Kind kind, const Owner& owner, const std::string& id) const;
  [[nodiscard]] Json list(Kind kind, const Owner& owner, const Page& page) const;

  // A `lifetime_s` of 0 is for ever.
  Json add_file(const Owner& owner, const std::string& filename, std::string_view bytes, int lifetime_s);
  // About a megabyte of a file, from the piece `next` on, which it moves on. Empty at the end.
  [[nodiscard]] std::string read_on(const std::string& file, std::int64_t& next) const;
  void delete_file(const Owner& owner, const std::string& id);

  // `request` has the fields that the client chose.
  Json add_batch(const Owner& owner, const Json& request, const BatchInput& input);
  // These keep what has been answered, and put the other lines into the error file.
  Json cancel(const Owner& owner, const std::string& id);
  void fail_batches_of(const std::string& model, const Gate& gate);

  // Claims the open batches of those whom `gate` lets in, as far as `wants` them. Each key's oldest come
  // first.
  [[nodiscard]] std::vector<Open> claim_batches(const Gate& gate,
                                                const std::function<bool(const Open&)>& wants) const;
  // It gives fewer than `most` if they come to a megabyte.
  [[nodiscard]] std::vector<BatchLine> unanswered(const std::string& batch, std::int64_t after,
                                                  std::int64_t most) const;
  // A line that has an answer keeps it. A batch ends with its last.
  void answer(const std::vector<Answer>& answers);
  // Deletes expired files, and finishes deletions and cancellations that a crash or a full disk held up.
  void tidy();
  // The latest batches of those whom `gate` lets in, without what is in them.
  [[nodiscard]] Json overview(const Gate& gate) const;

 private:
  enum State { kSettled, kOpen, kClosing, kBeingDeleted, kDeleted };

  void insert(Kind kind, const Owner& owner, const Json& record, State state) const;
  void update(const Json& record, State state) const;
  [[nodiscard]] Json record_of(const std::string& id) const;
  [[nodiscard]] std::vector<std::string> ids_in(State state) const;
  // Calls `visit` for the batches that `selection` picks and `gate` lets in, until it returns false.
  void for_batches(
      const Gate& gate, const std::string& selection,
      const std::function<bool(std::int64_t number, const std::string& user, Json batch)>& visit) const;
  void add_result(const std::string& batch, std::int64_t line, bool failed, const Json& response,
                  const Json& error) const;
  void publish_results(Json& batch, bool failed) const;
  void finish(Json& batch, const char* status) const;
  void begin_closing(const std::string& id,
                     const std::optional<BatchFault>& fault);  // Without one it is cancelled.
  void close(const std::string& batch_id);

  StoreFile file_;
  const database::Database& database_ = file_.database();
  std::string server_;
};

}  // namespace millrace::api
