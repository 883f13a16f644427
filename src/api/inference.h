#pragma once

#include "api/reply.h"

// The routes that run a model, or read with its tokenizer.
namespace millrace::api {

struct InferenceRoute;

const InferenceRoute* find_inference_route(std::string_view path);  // Null if there is none.
std::vector<std::string> inference_paths();
std::size_t body_limit(const InferenceRoute* route, const Limits& limits);  // `route` may be null.
// Empty unless a batch may use it.
std::optional<ModelKind> kind_for_batch(const InferenceRoute& route);
// As a body, or as the last event of a stream. `route` may be null.
std::string describe_refusal(const InferenceRoute* route, const Refusal& refusal, bool in_stream);

// Reads the request on side threads, and then starts its reply with the model that it names. `reservation` is
// dropped once it has been read.
void infer(const Backend& backend, const ModelList& models, const InferenceRoute& route, std::string body,
           std::shared_ptr<void> reservation, coordinator::Turn turn,
           const std::shared_ptr<Exchange>& exchange);

}  // namespace millrace::api
