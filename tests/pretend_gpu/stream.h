#pragma once

#include "memory.h"

namespace pretend {

// A back end, which queues work for a device. Nothing in the queue is done until the host waits for it, so a
// host that does not wait reads old results every time.
ggml_backend_t new_stream(ggml_backend_dev_t device, const Memory& memory);

// Returns once the stream that recorded the event has come to it. An event's context is a function that does
// so.
void await(ggml_backend_event_t event);

}  // namespace pretend
