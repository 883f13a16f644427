#include "bench/client.h"

#include <curl/curl.h>
#include <poll.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::bench {
namespace {

constexpr std::size_t kMaxUnreadBytes = 64'000'000;
constexpr double kNever = std::numeric_limits<double>::infinity();

struct Transfer {
  std::unique_ptr<curl_mime, void (*)(curl_mime*)> form{nullptr, curl_mime_free};
  std::unique_ptr<CURL, void (*)(CURL*)> easy{curl_easy_init(), curl_easy_cleanup};
  std::string url;
  std::string body;
  Client::Stream stream;
  std::string* whole = nullptr;  // Where an answer that is not a stream is stored.
  std::string unread;
  std::string failure;
  bool done = false;
  std::array<char, CURL_ERROR_SIZE> curl_error{};

  [[nodiscard]] long status() const {
    long code = 0;
    curl_easy_getinfo(easy.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  void read_events() {
    std::string_view rest = unread;
    for (std::size_t end = 0; (end = rest.find('\n')) != std::string_view::npos;
         rest.remove_prefix(end + 1)) {
      if (!rest.starts_with("data:")) continue;
      const std::string_view data = trim(rest.substr(5, end - 5));
      done |= data == "[DONE]";
      if (!done) stream.on_event(data);
    }
    unread.erase(0, unread.size() - rest.size());
  }

  // An exception from on_event ends the stream, with its message.
  static std::size_t receive(char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      if (transfer.unread.append(bytes, count).size() > kMaxUnreadBytes && transfer.whole == nullptr)
        throw Error("the answer is too large");
      if (transfer.whole == nullptr && transfer.status() == 200) transfer.read_events();
      return count;
    } catch (const std::exception& error) {
      transfer.failure = error.what();
      return 0;
    }
  }

  [[nodiscard]] std::string problem(CURLcode result) const {
    if (!failure.empty()) return failure;
    if (result != CURLE_OK)
      return std::format("{}: {}", url, curl_error[0] != 0 ? curl_error.data() : curl_easy_strerror(result));
    if (status() == 200) return done || whole != nullptr ? "" : "the stream ended before its [DONE]";
    std::string cause = printable(unread.substr(0, 200));
    try {
      cause = error_message(parse_json(unread, url));
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the text itself will do.
    }
    return std::format("{} answered {}: {}", url, status(),
                       status() == 401 ? "set $MILLRACE_API_KEY to its API key" : cause);
  }
};

}  // namespace

std::string ServerAddress::root() const {
  std::string_view text = trim(url);
  for (const std::string_view suffix : {"/", "/completions", "/chat", "/v1"}) {
    if (text.ends_with(suffix)) text.remove_suffix(suffix.size());
  }
  return (text.find("://") == std::string_view::npos ? "http://" : "") + std::string(text);
}

// This class uses libcurl's socket interface, since the simple interface visits every transfer for each
// token.
class Client::Transfers {
 public:
  explicit Transfers(const ServerAddress& address) : address_(address), root_(address.root()) {
    const std::string key =
        address.api_key.empty() ? environment("MILLRACE_API_KEY").value_or("") : address.api_key;
    if (printable(key) != key) throw InputError("the API key has a control character in it");
    multi_ = curl_multi_init();
    headers_ = curl_slist_append(curl_slist_append(nullptr, "Content-Type: application/json"), "Expect:");
    if (!key.empty()) curl_slist_append(headers_, ("Authorization: Bearer " + key).c_str());
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, watch);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(multi_, CURLMOPT_TIMERDATA, this);
  }

  ~Transfers() {
    for (const auto& [easy, transfer] : open) curl_multi_remove_handle(multi_, easy);
    open.clear();
    curl_multi_cleanup(multi_);
    curl_slist_free_all(headers_);
  }

  void start(std::string_view path, std::unique_ptr<Transfer> transfer) {
    CURL* easy = transfer->easy.get();
    transfer->url = root_ + std::string(path);
    curl_easy_setopt(easy, CURLOPT_URL, transfer->url.c_str());
    curl_easy_setopt(easy, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, transfer->form ? headers_->next : headers_);
    if (transfer->form) curl_easy_setopt(easy, CURLOPT_MIMEPOST, transfer->form.get());
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, Transfer::receive);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, transfer.get());
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, transfer->curl_error.data());
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, 30L);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, std::lround(std::ceil(address_.timeout_s)));
    if (!environment("no_proxy") && !environment("NO_PROXY"))
      curl_easy_setopt(easy, CURLOPT_NOPROXY, "localhost,127.0.0.0/8,::1");
    if (!address_.ca_file.empty()) curl_easy_setopt(easy, CURLOPT_CAINFO, address_.ca_file.c_str());
    if (!transfer->body.empty()) curl_easy_setopt(easy, CURLOPT_POSTFIELDS, transfer->body.c_str());
    open.emplace(easy, std::move(transfer));
    curl_multi_add_handle(multi_, easy);
  }

  std::string wait_for(std::string_view path, std::unique_ptr<Transfer> transfer) {
    std::string answer;
    std::optional<std::string> problem;
    bool answered = false;
    transfer->whole = &answer;
    transfer->stream.on_end = [&, &ended = *transfer](const std::string& error) {
      problem = error;
      answered = ended.status() > 200 && ended.status() != 503;
    };
    start(path, std::move(transfer));
    while (!problem) poll(1);
    if (problem->empty()) return answer;
    if (answered) throw Error("{}", *problem);
    throw Unreachable("{}", *problem);
  }

  void poll(double seconds) {
    const double wait_s = std::clamp(std::min(seconds, timer_s_ - monotonic_seconds()), 0.0, 1.0);
    int running = 0;
    if (::poll(sockets_.data(), sockets_.size(), static_cast<int>(std::ceil(wait_s * 1000))) > 0) {
      std::vector<pollfd> ready;  // libcurl changes sockets_ as it works.
      std::ranges::copy_if(sockets_, std::back_inserter(ready),
                           [](const pollfd& socket) { return socket.revents != 0; });
      for (const pollfd& socket : ready) {
        const int events = ((socket.revents & POLLOUT) != 0 ? CURL_CSELECT_OUT : 0) |
                           ((socket.revents & ~POLLOUT) != 0 ? CURL_CSELECT_IN : 0);
        curl_multi_socket_action(multi_, socket.fd, events, &running);
      }
    }
    if (monotonic_seconds() >= timer_s_) {
      timer_s_ = kNever;
      curl_multi_socket_action(multi_, CURL_SOCKET_TIMEOUT, 0, &running);
    }
    while (const CURLMsg* message = curl_multi_info_read(multi_, &running)) {
      const std::unique_ptr<Transfer> transfer = std::move(open.extract(message->easy_handle).mapped());
      const std::string problem = transfer->problem(message->data.result);
      curl_multi_remove_handle(multi_, transfer->easy.get());
      if (transfer->whole != nullptr) *transfer->whole = std::move(transfer->unread);
      transfer->stream.on_end(problem);
    }
  }

  std::map<CURL*, std::unique_ptr<Transfer>> open;

 private:
  static int watch(CURL* /*easy*/, curl_socket_t socket, int what, void* self, void* /*data*/) {
    std::vector<pollfd>& sockets = static_cast<Transfers*>(self)->sockets_;
    std::erase_if(sockets, [&](const pollfd& watched) { return watched.fd == socket; });
    const int events =
        ((what & CURL_POLL_IN) != 0 ? POLLIN : 0) | ((what & CURL_POLL_OUT) != 0 ? POLLOUT : 0);
    if (what != CURL_POLL_REMOVE) sockets.push_back({socket, static_cast<short>(events), 0});
    return 0;
  }

  static int set_timer(CURLM* /*multi*/, long milliseconds, void* self) {
    static_cast<Transfers*>(self)->timer_s_ =
        milliseconds < 0 ? kNever : monotonic_seconds() + static_cast<double>(milliseconds) / 1000;
    return 0;
  }

  ServerAddress address_;
  std::string root_;
  CURLM* multi_ = nullptr;
  curl_slist* headers_ = nullptr;
  std::vector<pollfd> sockets_;
  double timer_s_ = kNever;
};

Client::Client(const ServerAddress& address) : transfers_(std::make_unique<Transfers>(address)) {}

Client::~Client() = default;

std::string Client::get(std::string_view path) {
  return transfers_->wait_for(path, std::make_unique<Transfer>());
}

std::string Client::post(std::string_view path, std::string json) {
  auto transfer = std::make_unique<Transfer>();
  transfer->body = std::move(json);
  return transfers_->wait_for(path, std::move(transfer));
}

std::string Client::remove(std::string_view path) {
  auto transfer = std::make_unique<Transfer>();
  curl_easy_setopt(transfer->easy.get(), CURLOPT_CUSTOMREQUEST, "DELETE");
  return transfers_->wait_for(path, std::move(transfer));
}

std::string Client::upload(std::string_view path, const std::string& filename, const std::string& purpose,
                           std::string_view bytes) {
  auto transfer = std::make_unique<Transfer>();
  transfer->form.reset(curl_mime_init(transfer->easy.get()));
  const auto add = [&](const char* name, std::string_view value) {
    curl_mimepart* part = curl_mime_addpart(transfer->form.get());
    curl_mime_name(part, name);
    curl_mime_data(part, value.data(), value.size());
    return part;
  };
  add("purpose", purpose);
  curl_mime_filename(add("file", bytes), filename.c_str());
  return transfers_->wait_for(path, std::move(transfer));
}

std::string Client::first_model() {
  const Json models = parse_json(get("/v1/models"), "/v1/models");
  const auto id = "/data/0/id"_json_pointer;
  if (!models.contains(id) || !models[id].is_string()) throw Error("the server lists no model");
  return models[id].get<std::string>();
}

void Client::start(std::string_view path, std::string body, Stream stream) {
  auto transfer = std::make_unique<Transfer>();
  transfer->body = std::move(body);
  transfer->stream = std::move(stream);
  transfers_->start(path, std::move(transfer));
}

void Client::poll(double seconds) { transfers_->poll(seconds); }

int Client::open_streams() const { return static_cast<int>(transfers_->open.size()); }

std::string error_message(const Json& body) {
  const Json& error = body.contains("error") ? body["error"] : body;
  const Json& message = error.contains("message") ? error["message"] : error;
  return printable((message.is_string() ? message.get<std::string>() : dump_json(message)).substr(0, 500));
}

}  // namespace millrace::bench
