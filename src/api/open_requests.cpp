#include "api/open_requests.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/system.h"
#include "base/text.h"

namespace millrace::api {
namespace {

// The time left is worked out from so many of the latest steps of progress, since a prompt slows as it goes.
constexpr std::size_t kRecentSteps = 8;

const char* state_of(const OpenRequests::Status& status) {
  if (!status.is_running) return "waiting";
  return status.prompt_tokens_done < status.prompt_tokens ? "prefilling" : "decoding";
}

}  // namespace

void OpenRequests::open(const std::string& id, const Call& call, Handlers handlers) {
  requests_[id] = {call.model.get(), call.turn, call.arrived_s, std::move(handlers)};
}

void OpenRequests::close(const std::string& id, std::string_view outcome, bool was_served) {
  const auto node = requests_.extract(id);
  if (!node) return;
  const OpenRequest& request = node.mapped();
  const Status status = request.handlers.status();
  if (was_served)
    usage_.add(request.turn.user, status.prompt_tokens, status.output_tokens, request.turn.is_batch);
  log::info(
      "request {} key={} model={} outcome={} prompt_tokens={} cached_tokens={} output_tokens={} "
      "seconds={:.3f}{}",
      id, request.turn.user.empty() ? "-" : request.turn.user, request.model->name, outcome,
      status.prompt_tokens, status.cached_tokens, status.output_tokens,
      monotonic_seconds() - request.arrived_s, request.turn.is_batch ? " batch" : "");
}

Json OpenRequests::describe(const Caller& caller) const {
  std::multimap<double, Json> by_arrival;
  for (const auto& [id, request] : requests_) {
    if (!caller.is_admin && request.turn.user != caller.name) continue;
    const Status status = request.handlers.status();
    Json left_s;
    if (request.recent_progress.size() > 1 && status.is_running &&
        status.prompt_tokens_done < status.prompt_tokens) {
      const auto [first_s, first_tokens] = request.recent_progress.front();
      const auto [last_s, last_tokens] = request.recent_progress.back();
      left_s = static_cast<double>(status.prompt_tokens - status.prompt_tokens_done) * (last_s - first_s) /
               static_cast<double>(last_tokens - first_tokens);
    }
    by_arrival.emplace(request.arrived_s, Json{{"id", id},
                                               {"key", request.turn.user},
                                               {"model", request.model->name},
                                               {"state", state_of(status)},
                                               {"batch", request.turn.is_batch},
                                               {"age_s", monotonic_seconds() - request.arrived_s},
                                               {"prompt_tokens", status.prompt_tokens},
                                               {"prompt_tokens_done", status.prompt_tokens_done},
                                               {"cached_tokens", status.cached_tokens},
                                               {"output_tokens", status.output_tokens},
                                               {"prompt_left_s", std::move(left_s)}});
  }
  Json list = Json::array();
  for (auto& [arrived_s, request] : by_arrival) list.push_back(std::move(request));
  return {{"requests", std::move(list)}};
}

void OpenRequests::cancel(const std::string& id, const Caller& caller) {
  const auto found = requests_.find(id);
  if (found == requests_.end() || (!caller.is_admin && found->second.turn.user != caller.name))
    throw Refusal(404, "request_not_found",
                  std::format("No open request has the id '{}'.", printable(id.substr(0, 200))));
  // Clients do not send a request again after this status, as they would after a 409 or a 503.
  const auto cancel = found->second.handlers.cancel;
  cancel(Refusal(410, "request_cancelled", "The request was cancelled on the server."));
}

int OpenRequests::count(const Model& model) const {
  return static_cast<int>(
      std::ranges::count(requests_, &model, [](const auto& entry) { return entry.second.model; }));
}

void OpenRequests::tick() {
  const double now_s = monotonic_seconds();
  for (auto& [id, request] : requests_) {
    const Status status = request.handlers.status();
    auto& progress = request.recent_progress;
    if (!status.is_running || (!progress.empty() && status.prompt_tokens_done < progress.back().second))
      progress.clear();
    if (status.is_running && (progress.empty() || status.prompt_tokens_done > progress.back().second))
      progress.emplace_back(now_s, status.prompt_tokens_done);
    if (progress.size() > kRecentSteps) progress.pop_front();
  }
}

}  // namespace millrace::api
