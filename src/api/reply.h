#pragma once

#include <memory>
#include <string>

#include "api/http.h"
#include "api/metrics.h"
#include "api/request.h"
#include "api/transport.h"
#include "coordinator/service.h"

namespace millrace::api {

// What every reply uses. All of it outlives them.
struct Backend {
  coordinator::Service& service;
  const text::TextModel& text;
  const Options& options;
  Metrics& metrics;
  Transport& transport;
};

// Submits a generation for each choice and answers through `exchange` as they go. A client that leaves
// cancels them all. `arrived_s` is on the clock of monotonic_seconds().
void start_reply(const Backend& backend, std::shared_ptr<const Request> request,
                 std::shared_ptr<Exchange> exchange, double arrived_s);

}  // namespace millrace::api
