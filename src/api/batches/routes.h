#pragma once

#include "api/batches/runner.h"

// OpenAI's /v1/files and /v1/batches.
namespace millrace::api {

inline constexpr std::string_view kFilesPath = "/v1/files";
inline constexpr std::string_view kBatchesPath = "/v1/batches";

bool is_batch_route(std::string_view path);

// One HTTP request to the routes of files and batches.
struct BatchCall {
  HttpHead head;
  std::string body;
  std::shared_ptr<void> reservation;
  Caller caller;
  // The largest input file that a batch may have, in bytes. A file of results may be larger than any upload.
  std::size_t largest_input = 0;
  // Returns the model's own name for the model that a line names for this endpoint. Any thread may call it,
  // and it throws Refusal.
  std::function<std::string(const std::string& endpoint, const std::string& model)> resolve;
};

// Throws Refusal for a method that the path does not take.
void answer_batch_route(BatchCall call, BatchRunner& runner, const std::shared_ptr<Exchange>& exchange);

}  // namespace millrace::api
