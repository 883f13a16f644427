#pragma once

#include <ggml-backend.h>

#include <optional>

namespace millrace::llama {

// The nodes that make a Shortlist of each row of logits, on the device that has them.
struct Shortlists {
  ggml_tensor* inverse_temperatures = nullptr;  // An input, with a value for each row.
  ggml_tensor* tokens = nullptr;
  ggml_tensor* logits = nullptr;
  ggml_tensor* shares = nullptr;
};

// Empty where sending the rows whole is as quick, or the device cannot make them.
std::optional<Shortlists> shortlists_of(ggml_context* arena, ggml_tensor* logits, ggml_backend_dev_t gpu);

}  // namespace millrace::llama
