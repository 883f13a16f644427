#pragma once

#include "api/batches/upload.h"
#include "database/database.h"

namespace millrace::api {

// Uploads, batches and their results, each of which belongs to one key. Whatever a call changes is on the
// disk when it returns. Objects are as OpenAI's API has them. One thread may use it; calls throw Refusal for
// what is not there, and Error if the disk fails.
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
    std::string user;
    std::string model;
    std::string endpoint;
  };
  struct Answer {
    std::string batch;
    std::int64_t line = 0;
    int status = 0;
    std::string body;
  };

  // Throws Error if another server has the file.
  explicit BatchStore(const fs::path& path);

  [[nodiscard]] Json find(Kind kind, const std::string& user, const std::string& id) const;
  [[nodiscard]] Json list(Kind kind, const std::string& user, const Page& page) const;

  Json add_file(const std::string& user, const std::string& filename, const std::string& purpose,
                std::string_view bytes);
  [[nodiscard]] std::string content(const std::string& user, const std::string& id) const;
  void delete_file(const std::string& user, const std::string& id);

  // `request` has the fields that the client chose.
  Json add_batch(const std::string& user, const Json& request, const BatchInput& input);
  // What has been answered is kept, and the other lines go to the error file.
  Json cancel(const std::string& user, const std::string& id);

  [[nodiscard]] std::vector<Open> open_batches(int most) const;  // Each key's oldest come first.
  [[nodiscard]] std::vector<BatchLine> unanswered(const std::string& batch, std::int64_t after,
                                                  std::int64_t most) const;
  // A line that has an answer keeps it. A batch ends with its last.
  void answer(const std::vector<Answer>& answers);
  // The latest batches of all keys, without what is in them.
  [[nodiscard]] Json overview() const;

 private:
  void insert(Kind kind, const std::string& user, const Json& record, bool is_open) const;
  [[nodiscard]] Json record_of(const std::string& id) const;
  void finish(Json& batch, const char* status) const;

  std::shared_ptr<void> lock_;
  database::Database database_;
};

}  // namespace millrace::api
