#pragma once

#include <memory>
#include <string>

#include "api/http.h"
#include "api/next_turns.h"
#include "api/open_requests.h"
#include "api/request.h"
#include "api/transport.h"

namespace millrace::api {

// What every reply uses. All of it outlives them.
struct Backend {
  const Options& options;
  OpenRequests& open_requests;
  Transport& transport;
  NextTurns& next_turns;
};

// Submits a generation for each choice and answers through the exchange as they go. A client that leaves
// cancels them all.
void start_reply(const Backend& backend, const Call& call, std::shared_ptr<const Request> request);

}  // namespace millrace::api
