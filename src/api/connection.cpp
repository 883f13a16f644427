#include "api/connection.h"

#include <format>
#include <utility>

#include "api/gate.h"
#include "base/system.h"

namespace millrace::api {
namespace {

constexpr double kDrainSeconds = 5;
constexpr double kSurplusSeconds = 2;
constexpr std::size_t kMaxPipelinedBytes = 1 << 20;
// A body that does not state its length reserves buffer space in steps of this size.
constexpr std::size_t kBodyStepBytes = 1 << 20;
constexpr std::size_t kKeptBufferBytes = 16 * 1024;

void release_if_large(std::string& buffer) {
  if (buffer.capacity() > kKeptBufferBytes) buffer.shrink_to_fit();
}

}  // namespace

Connection::Connection(Site& site, std::unique_ptr<Socket> socket, bool surplus)
    : site_(site),
      socket_(std::move(socket)),
      surplus_(surplus),
      deadline_s_(monotonic_seconds() + (surplus ? kSurplusSeconds : site.options.limits.read_timeout_s)) {}

void Connection::read() {
  socket_->read(incoming_, [this, self = shared_from_this()](std::size_t bytes) {
    if (state_ == State::kClosed) return;
    if (bytes == 0 || input_.size() > kMaxPipelinedBytes) return close();
    if (state_ != State::kDraining && (state_ != State::kSending || reuse_))
      input_.append(incoming_.data(), bytes);
    parse();
    read();
  });
}

void Connection::parse() {
  try {
    if (state_ == State::kHead) {
      if (input_.empty()) return;
      if (!reader_) reader_.emplace(std::numeric_limits<std::uint32_t>::max());
      if (!reader_->read_head(input_)) return;
      admit();
    }
    if (state_ != State::kBody) return;
    const bool is_whole = reader_->read_body(input_);
    if (reader_->body_bytes() > reserved_bytes_)
      reserve(std::max(kBodyStepBytes, reader_->body_bytes() - reserved_bytes_));
    if (!is_whole) return;
    state_ = State::kAnswering;
    quiet_since_s_ = monotonic_seconds();
    reuse_ = reader_->keep_alive() && !surplus_;
    site_.handler.handle(head_, reader_->take_body(), std::move(reservation_), shared_from_this());
  } catch (const Refusal& refusal) {
    state_ = State::kAnswering;
    refuse(refusal);
  } catch (const std::exception& error) {
    refuse(Refusal(500, "internal_error", error.what()));
  }
}

void Connection::admit() {
  head_ = reader_->head();
  head_.local_user = socket_->local_user();
  chunked_ = reader_->takes_chunks();
  if (surplus_ && head_.path != "/health")
    throw Refusal(429, "too_many_connections",
                  "The server has all the connections it takes. Try again shortly.");
  reader_->limit_body(site_.handler.admit(head_));

  if (!reader_->complete() && head_.method != "POST")
    throw Refusal(400, "invalid_http", "This route takes no body.");
  state_ = State::kBody;
  deadline_s_ = monotonic_seconds() + site_.options.limits.read_timeout_s;
  reserved_bytes_ = 0;
  reserve(reader_->body_bytes());
  if (reader_->awaits_continue() && !reader_->complete()) {
    queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
    flush();
  }
}

// Counts more of the body against what all connections may buffer together.
void Connection::reserve(std::size_t bytes) {
  const Limits& limits = site_.options.limits;
  if (*site_.buffered_bytes + bytes > limits.buffered_body_bytes)
    throw Refusal(429, "too_many_uploads", "The server is still reading other requests. Try again shortly.");
  reserved_bytes_ += bytes;
  *site_.buffered_bytes += reserved_bytes_;
  reservation_ = std::shared_ptr<void>(
      nullptr, [total = site_.buffered_bytes, held = reserved_bytes_](void*) { *total -= held; });
  // A large body gets one more read timeout for each `limits.body_bytes` of its size.
  if (reserved_bytes_ > limits.body_bytes)
    deadline_s_ +=
        limits.read_timeout_s * static_cast<double>(bytes) / static_cast<double>(limits.body_bytes);
}

void Connection::begin_response(int status, std::string_view content_type) {
  site_.handler.count_response(status);
  queued_ += std::format(
      "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nCache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n",
      status, status_text(status), content_type);
  queued_ += cors_headers(head_, site_.options);
  if (status == 401) queued_ += "WWW-Authenticate: Basic realm=\"Millrace: the API key is the password\"\r\n";
  if (status == 429 || status == 503) queued_ += "Retry-After: 1\r\n";
  if (!reuse_) queued_ += "Connection: close\r\n";
}

void Connection::respond(int status, std::string_view content_type, std::string_view body,
                         std::string_view headers) {
  if (state_ != State::kAnswering) return;
  begin_response(status, content_type);
  queued_ += std::format("{}Content-Length: {}\r\n\r\n", headers, body.size());
  if (head_.method != "HEAD") queued_ += body;
  finish_response();
}

void Connection::download(std::int64_t bytes, std::function<void(TakePiece)> read_on) {
  if (state_ != State::kAnswering) return;
  begin_response(200, "application/octet-stream");
  queued_ += std::format("Content-Length: {}\r\n\r\n", bytes);
  download_bytes_left_ = head_.method == "HEAD" ? 0 : bytes;
  if (download_bytes_left_ == 0) return finish_response();
  read_on_ = std::move(read_on);
  flush();
}

void Connection::fetch_piece() {
  const auto read_on = std::exchange(read_on_, nullptr);
  read_on([this, weak = weak_from_this(), read_on](const std::string& piece) {
    const auto self = weak.lock();
    if (!self || state_ != State::kAnswering) return;
    if (piece.empty()) return close();
    queued_ += piece;
    download_bytes_left_ -= std::ssize(piece);
    if (download_bytes_left_ <= 0) return finish_response();
    read_on_ = read_on;
    flush();
  });
}

void Connection::refuse(const Refusal& refusal) {
  // In a download, the client would take an error message for part of the file.
  if (download_bytes_left_ > 0) return close();
  const std::string text = site_.handler.describe(head_, refusal, streaming_);
  streaming_ ? end_stream(text) : respond(refusal.status, "application/json", text, {});
}

void Connection::queue_events(std::string_view events) {
  if (!std::exchange(streaming_, true)) {
    begin_response(200, "text/event-stream");
    queued_ += chunked_ ? "X-Accel-Buffering: no\r\nTransfer-Encoding: chunked\r\n\r\n" : "\r\n";
  }
  queued_ += chunked_ ? as_chunk(events) : std::string(events);
}

void Connection::stream(std::string_view events) {
  if (state_ != State::kAnswering || overflowed_) return;
  if (queued_.size() + writing_.size() - written_ > site_.options.limits.unread_bytes) {
    overflowed_ = true;
    return site_.transport.defer([self = shared_from_this()] { self->close(); });
  }
  queue_events(events);
  // A batch's tokens are written after the workers have been sent their next batch.
  if (std::exchange(flush_deferred_, true)) return;
  site_.transport.defer([this, self = shared_from_this()] {
    flush_deferred_ = false;
    if (state_ == State::kAnswering) flush();
  });
}

void Connection::end_stream(std::string_view events) {
  if (state_ != State::kAnswering || overflowed_) return;
  queue_events(events);
  if (chunked_) queued_ += last_chunk();
  finish_response();
}

void Connection::finish_response() {
  state_ = State::kSending;
  on_gone_ = nullptr;
  reservation_.reset();
  reader_.reset();
  flush();
}

// Most chunks leave in try_write, which spares them a turn of the event loop.
void Connection::flush() {
  if (!writing_.empty()) return;
  if (!queued_.empty()) {
    const std::size_t sent = socket_->try_write(queued_);
    progressed_ |= sent > 0;
    queued_.erase(0, sent);
  }
  if (queued_.empty()) return all_sent();
  writing_.swap(queued_);
  write_rest();
}

void Connection::write_rest() {
  socket_->write_some(std::string_view(writing_).substr(written_),
                      [this, self = shared_from_this()](std::size_t bytes) {
                        if (state_ == State::kClosed) return;
                        if (bytes == 0) return close();
                        progressed_ = true;
                        written_ += bytes;
                        if (written_ < writing_.size()) return write_rest();
                        writing_.clear();
                        written_ = 0;
                        flush();
                      });
}

void Connection::all_sent() {
  if (read_on_) return fetch_piece();
  if (state_ != State::kSending) return;
  for (std::string* buffer : {&input_, &queued_, &writing_}) release_if_large(*buffer);
  if (!std::exchange(reuse_, false)) {
    state_ = State::kDraining;
    deadline_s_ = monotonic_seconds() + (surplus_ ? kSurplusSeconds : kDrainSeconds);
    input_.clear();
    return socket_->stop_writing();
  }
  state_ = State::kHead;
  deadline_s_ = monotonic_seconds() + site_.options.limits.read_timeout_s;
  head_ = {};
  on_silence_ = nullptr;
  streaming_ = false;
  if (!input_.empty()) site_.transport.defer([self = shared_from_this()] { self->parse(); });
}

void Connection::tick(double now_s) {
  if (state_ == State::kClosed) return;
  if (state_ != State::kAnswering && state_ != State::kSending) {
    quiet_since_s_ = now_s;
    if (now_s > deadline_s_) close();
    return;
  }
  const Options& options = site_.options;
  const bool keeps_alive = on_silence_ && options.keep_alive;
  if (std::exchange(progressed_, false) || (writing_.empty() && !keeps_alive)) quiet_since_s_ = now_s;
  if (!writing_.empty()) {
    if (now_s - quiet_since_s_ > options.limits.write_timeout_s) close();
  } else if (now_s - quiet_since_s_ > options.limits.silence_s && state_ == State::kAnswering) {
    on_silence_();
  }
}

void Connection::shut_down() {
  const auto gone = std::exchange(on_gone_, nullptr);
  reuse_ = false;
  refuse(Refusal(503, "shutting_down", "The server is shutting down."));
  if (gone) gone();
  close();
}

void Connection::close() {
  if (std::exchange(state_, State::kClosed) == State::kClosed) return;
  const auto self = shared_from_this();
  socket_->close();
  reservation_.reset();
  if (const auto gone = std::exchange(on_gone_, nullptr)) gone();
  site_.closed(this);
}

}  // namespace millrace::api
