#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "api/http_reader.h"
#include "api/transport.h"

namespace millrace::api {

class Connection;

// What the connections of one server share. They stop using it when they close.
struct Site {
  const Options& options;
  Handler& handler;
  Transport& transport;
  std::function<void(Connection*)> closed;
  std::shared_ptr<std::atomic<std::size_t>> buffered_bytes = std::make_shared<std::atomic<std::size_t>>(0);
};

// One client's requests, one after another. A read is always pending, so a client that leaves is noticed
// even while its request waits.
class Connection final : public Exchange, public std::enable_shared_from_this<Connection> {
 public:
  // A `surplus` connection, which is past the limit on connections, gets a single answer: /health or 429.
  Connection(Site& site, std::unique_ptr<Socket> socket, bool surplus);

  void start() { read(); }
  // Applies the time limits, and keeps a silent stream alive.
  void tick(double now_s);
  void shut_down();
  [[nodiscard]] bool is_answering() const { return state_ == State::kAnswering || state_ == State::kSending; }

  void respond(int status, std::string_view content_type, std::string_view body,
               std::string_view headers) override;
  void refuse(const Refusal& refusal) override;
  void expect_stream(std::function<void()> on_silence) override { on_silence_ = std::move(on_silence); }
  void stream(std::string_view events) override;
  void end_stream(std::string_view events) override;
  void download(std::int64_t bytes, std::function<void(TakePiece)> read_on) override;
  void on_gone(std::function<void()> callback) override { on_gone_ = std::move(callback); }

 private:
  enum class State {
    kHead,
    kBody,
    kAnswering,  // The handler has the request.
    kSending,    // The whole reply is queued.
    // The reply is sent, but closing on a client that is still sending could make it lose the reply.
    kDraining,
    kClosed,
  };

  void read();
  void parse();
  void admit();
  void reserve(std::size_t bytes);
  void fetch_piece();
  void begin_response(int status, std::string_view content_type);
  void queue_events(std::string_view events);
  void finish_response();
  void flush();
  void write_rest();
  void all_sent();
  void close();

  Site& site_;
  std::unique_ptr<Socket> socket_;
  bool surplus_;
  State state_ = State::kHead;
  double deadline_s_;  // The time at which reading from the client times out.

  std::optional<HttpReader> reader_;
  HttpHead head_;
  std::shared_ptr<void> reservation_;
  std::size_t reserved_bytes_ = 0;
  std::function<void()> on_gone_;
  std::function<void()> on_silence_;
  // Fetches a download's next piece. It is set while the download waits for the previous piece to be sent.
  std::function<void(TakePiece)> read_on_;
  std::int64_t download_bytes_left_ = 0;
  bool reuse_ = false;
  bool chunked_ = false;
  bool streaming_ = false;

  std::array<char, 8192> incoming_{};
  std::string input_;
  std::string queued_;
  std::string writing_;  // The bytes of the pending write; empty if there is none.
  std::size_t written_ = 0;
  bool overflowed_ = false;
  bool flush_deferred_ = false;
  bool progressed_ = false;  // Whether the client has taken any bytes since the last tick.
  double quiet_since_s_ = 0;
};

}  // namespace millrace::api
