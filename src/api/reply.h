#pragma once

#include <memory>
#include <string>

#include "api/http.h"
#include "api/models.h"
#include "api/request.h"
#include "api/transport.h"

namespace millrace::api {

// What every reply uses. All of it outlives them.
struct Backend {
  const Options& options;
  UsageByKey& usage;
  Transport& transport;
};

// One request, however it came.
struct Call {
  std::shared_ptr<Model> model;
  coordinator::Turn turn;
  std::shared_ptr<Exchange> exchange;
  double arrived_s = 0;  // On the clock of monotonic_seconds().
};

// Submits a generation for each choice and answers through the exchange as they go. A client that leaves
// cancels them all.
void start_reply(const Backend& backend, Call call, std::shared_ptr<const Request> request);

}  // namespace millrace::api
