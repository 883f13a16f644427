#pragma once

#include <ggml-backend.h>

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "base/types.h"

namespace millrace::llama {

// A whole embedding or reranking model, run by llama.cpp. One thread may use it at a time. Failures throw
// Error.
class Embedder {
 public:
  struct Settings {
    bool ranks = false;
    int context = 0;
    ggml_backend_dev_t gpu = nullptr;
    int threads = 1;
  };

  Embedder(const std::filesystem::path& gguf, const Settings& settings);
  ~Embedder();

  [[nodiscard]] int width() const;
  // A passage's vector, or its one score. `second` is where the second text of a pair begins, or 0.
  std::vector<float> run(std::span<const Token> tokens, int second);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// Tries the model in a child process, and then returns the width of its output. Throws InputError if the
// model cannot run.
int examine_embedder(const std::filesystem::path& gguf, bool ranks);

}  // namespace millrace::llama
