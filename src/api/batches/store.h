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
  // Which objects one call of list() returns.
  struct Page {
    std::string after;
    std::int64_t limit = 0;
    bool oldest_first = false;
    std::string purpose;
  };
  // A batch that is still in progress.
  struct Open {
    std::string id;
    std::string user;  // The name of the batch's owner.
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

  // Returns the owner that has the caller's name and either the caller's credential or this server's address.
  // So a key may be replaced, and a server may move, but two servers with different keys share nothing.
  [[nodiscard]] Owner owner_of(const Caller& caller);

  [[nodiscard]] Json find(Kind kind, const Owner& owner, const std::string& id) const;
  [[nodiscard]] Json list(Kind kind, const Owner& owner, const Page& page) const;

  // A file whose `lifetime_s` is 0 never expires.
  Json add_file(const Owner& owner, const std::string& filename, std::string_view bytes, int lifetime_s);
  // Returns about a megabyte of a file, starting at the piece numbered `next`, and advances `next`. The
  // result is empty at the file's end.
  [[nodiscard]] std::string read_on(const std::string& file, std::int64_t& next) const;
  void delete_file(const Owner& owner, const std::string& id);

  // `request` has the fields that the client chose.
  Json add_batch(const Owner& owner, const Json& request, const BatchInput& input);
  // These two functions end batches early. They keep the answers so far, and put the other lines into the
  // error file.
  Json cancel(const Owner& owner, const std::string& id);
  void fail_batches_of(const std::string& model, const Gate& gate);

  // Claims the open batches that `wants` accepts, among those whose owners `gate` lets in. Each key's oldest
  // batches come first.
  [[nodiscard]] std::vector<Open> claim_batches(const Gate& gate,
                                                const std::function<bool(const Open&)>& wants) const;
  // Returns up to `most` unanswered lines after line `after`, or fewer if they come to a megabyte.
  [[nodiscard]] std::vector<BatchLine> unanswered(const std::string& batch, std::int64_t after,
                                                  std::int64_t most) const;
  // Stores answers. A line that already has an answer keeps it, and a batch ends with its last answer.
  void answer(const std::vector<Answer>& answers);
  // Deletes expired files, and finishes deletions and cancellations that a crash or a full disk held up.
  void tidy();
  // Returns the latest batches of the owners whom `gate` lets in, without their contents.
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
                     // Begins to end a batch early. The batch fails with `fault`, or is cancelled if there is
                     // none.
                     const std::optional<BatchFault>& fault);
  void close(const std::string& batch_id);

  StoreFile file_;
  const database::Database& database_ = file_.database();
  std::string server_;
};

}  // namespace millrace::api
