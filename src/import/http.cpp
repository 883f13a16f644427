#include "import/http.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::import {
namespace {

constexpr double kOutageS = 90;
constexpr double kFirstWaitS = 0.1;
constexpr double kLongestWaitS = 5;
constexpr double kMostAskedS = 3600;

struct Transfer {
  const HttpRequest& request;
  CURL* curl;
  HttpResponse response;
  std::exception_ptr thrown;  // Exceptions cannot pass through libcurl.
  bool stopped = false;
};

std::size_t on_header(char* data, std::size_t, std::size_t size, void* context) {
  static_cast<Transfer*>(context)->response.add_header({data, size});
  return size;
}

std::size_t on_body(char* data, std::size_t, std::size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  long status = 0;
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &status);
  try {
    transfer.stopped = status / 100 != 2 || !transfer.request.receive(status, {data, size});
  } catch (...) {
    transfer.thrown = std::current_exception();
  }
  return transfer.stopped || transfer.thrown ? CURL_WRITEFUNC_ERROR : size;
}

// Finds the CA certificates. libcurl's default path lies in the environment that it was installed into, which
// may be gone when a copy of the library runs.
std::optional<std::string> certificate_bundle() {
  for (const char* variable : {"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}) {
    if (auto bundle = environment(variable)) return bundle;
  }
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return std::nullopt;
}

}  // namespace

void HttpResponse::add_header(std::string_view line) {
  if (const std::size_t colon = line.find(':'); colon != std::string_view::npos)
    headers[lower(line.substr(0, colon))] = trim(line.substr(colon + 1));
}

// The hub's own header reads: RateLimit: "resolvers";r=0;t=SECONDS
double HttpResponse::asked_wait_s() const {
  double wait_s = 0;
  if (const auto after = headers.find("retry-after"); after != headers.end()) {
    wait_s = parse_number(after->second)
                 .value_or(std::difftime(curl_getdate(after->second.c_str(), nullptr), std::time(nullptr)));
  }
  if (const auto limit = headers.find("ratelimit"); limit != headers.end() && status == 429) {
    for (const std::string_view part : split(limit->second, ';')) {
      if (trim(part).starts_with("t="))
        wait_s = std::max(wait_s, parse_number(trim(part).substr(2)).value_or(0));
    }
  }
  return std::max(wait_s, 0.0);
}

bool HttpResponse::may_pass() const {
  return !failure.empty() || status / 100 == 5 || status == 408 || status == 429;
}

std::string HttpResponse::trouble() const {
  if (!failure.empty()) return failure;
  if (status / 100 == 2) return "the answer ended early";
  const auto message = headers.find("x-error-message");
  return std::format("HTTP status {}{}", status,
                     message == headers.end() ? "" : ": " + printable(message->second.substr(0, 400)));
}

bool Backoff::waits_after(const HttpResponse& response, std::string_view label) {
  const double outage_s = parse_number(environment("MILLRACE_OUTAGE_S").value_or("")).value_or(kOutageS);
  if (!response.may_pass() && response.status / 100 != 2) return false;
  const double asked_s = response.asked_wait_s();
  const double own_s = std::clamp(waited_s_, kFirstWaitS, kLongestWaitS);
  asked_s_ += asked_s;
  if (waited_s_ >= outage_s || asked_s_ > kMostAskedS) return false;
  waited_s_ += own_s;
  log::warning("downloading {}: {}; trying again in {:.1f} s", label, response.trouble(),
               std::max(own_s, asked_s));
  std::this_thread::sleep_for(std::chrono::duration<double>(std::max(own_s, asked_s)));
  return true;
}

HttpResponse perform(const HttpRequest& request) {
  thread_local const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* curl = handle.get();
  if (curl == nullptr) throw Error("libcurl cannot start");
  Transfer transfer{request, curl};
  std::array<char, CURL_ERROR_SIZE> cause{};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR,
                   request.url.starts_with("https:") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 15L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  const double patience_s = parse_number(environment("HF_HUB_DOWNLOAD_TIMEOUT").value_or("")).value_or(60);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(std::clamp(patience_s, 1.0, 3600.0)));
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, std::format("millrace/{}", version()).c_str());
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, cause.data());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.receive ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  if (!request.range.empty()) curl_easy_setopt(curl, CURLOPT_RANGE, request.range.c_str());
  if (request.token) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.token->c_str());
  }
  if (const auto bundle = certificate_bundle()) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle->c_str());

  const CURLcode code = curl_easy_perform(curl);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &transfer.response.status);
  const char* last_url = nullptr;
  curl_easy_getinfo(curl, CURLINFO_EFFECTIVE_URL, &last_url);
  transfer.response.url = last_url != nullptr ? last_url : request.url;
  curl_easy_reset(curl);  // It forgets the options, and keeps the connections.
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  transfer.response.is_misdirected = code == CURLE_COULDNT_RESOLVE_HOST ||
                                     code == CURLE_COULDNT_RESOLVE_PROXY ||
                                     code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_URL_MALFORMAT ||
                                     code == CURLE_UNSUPPORTED_PROTOCOL;
  if (code != CURLE_OK && !transfer.stopped) {
    transfer.response.failure = printable(cause[0] != '\0' ? cause.data() : curl_easy_strerror(code));
  }
  return std::move(transfer.response);
}

}  // namespace millrace::import
