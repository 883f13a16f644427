#include "api/http_reader.h"

#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include <format>

#include "base/text.h"

namespace millrace::api {
namespace {

namespace http = boost::beast::http;

constexpr std::uint32_t kMaxHeadBytes = 32 * 1024;

}  // namespace

struct HttpReader::Parser : http::request_parser<http::string_body> {};

HttpReader::HttpReader(std::size_t max_body_bytes)
    : max_body_bytes_(max_body_bytes), parser_(std::make_unique<Parser>()) {
  parser_->body_limit(max_body_bytes);
  parser_->header_limit(kMaxHeadBytes);
}

HttpReader::~HttpReader() = default;

void HttpReader::refuse_body() const {
  throw Refusal(413, "request_too_large",
                std::format("The request body may be at most {} bytes.", max_body_bytes_));
}

void HttpReader::limit_body(std::size_t bytes) {
  parser_->body_limit(max_body_bytes_ = bytes);
  if (body_bytes() > bytes) refuse_body();
}

// Feeds `input` to the parser. Returns false if the parser needs more bytes.
bool HttpReader::put(std::string& input) {
  if (input.empty()) return false;
  boost::system::error_code error;
  input.erase(0, parser_->put(boost::asio::buffer(input), error));
  if (error == http::error::body_limit) refuse_body();
  if (error == http::error::header_limit || (error == http::error::need_more && input.size() > kMaxHeadBytes))
    throw Refusal(431, "request_too_large",
                  std::format("The request's headers may be at most {} bytes.", kMaxHeadBytes));
  if (error && error != http::error::need_more)
    throw Refusal(400, "invalid_http", std::format("The request is not valid HTTP: {}.", error.message()));
  return !error;
}

bool HttpReader::read_head(std::string& input) {
  while (!parser_->is_header_done()) {
    if (!put(input)) return false;
  }
  return true;
}

bool HttpReader::read_body(std::string& input) {
  parser_->eager(true);
  while (!parser_->is_done()) {
    if (!put(input)) return false;
  }
  return true;
}

HttpHead HttpReader::head() const {
  const auto& message = parser_->get();
  const std::size_t mark = message.target().find('?');
  return {.method = message.method_string(),
          .path = message.target().substr(0, mark),
          .query = mark == std::string::npos ? "" : message.target().substr(mark + 1),
          .content_type = message[http::field::content_type],
          .host = message[http::field::host],
          .authorization = message[http::field::authorization],
          .api_key = message["X-Api-Key"],
          .origin = message[http::field::origin],
          .requested_headers = message[http::field::access_control_request_headers],
          .fetch_site = message["Sec-Fetch-Site"],
          .fetch_mode = message["Sec-Fetch-Mode"]};
}

bool HttpReader::keep_alive() const { return takes_chunks() && parser_->keep_alive(); }
bool HttpReader::takes_chunks() const { return parser_->get().version() >= 11; }
bool HttpReader::awaits_continue() const {
  return lower(parser_->get()[http::field::expect]) == "100-continue";
}
bool HttpReader::complete() const { return parser_->is_done(); }

std::size_t HttpReader::body_bytes() const {
  return parser_->chunked() ? parser_->get().body().size() : parser_->content_length().value_or(0);
}

std::string HttpReader::take_body() { return std::move(parser_->get().body()); }

std::string_view status_text(int status) { return http::obsolete_reason(http::int_to_status(status)); }

std::string as_chunk(std::string_view bytes) {
  return boost::beast::buffers_to_string(boost::beast::http::make_chunk(boost::asio::buffer(bytes)));
}

std::string last_chunk() { return boost::beast::buffers_to_string(boost::beast::http::make_chunk_last()); }

}  // namespace millrace::api
