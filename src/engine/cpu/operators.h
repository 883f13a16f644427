#pragma once

#include <ggml.h>

#include <atomic>

#include "engine/cpu/kernels.h"
#include "llama/tuning.h"

// The kernels as nodes of a ggml graph. Each of ggml's threads calls one with its share of the work.
namespace millrace::engine::cpu {

struct Share {
  int thread;
  int threads;

  [[nodiscard]] std::int64_t begin(std::int64_t count) const { return count * thread / threads; }
  [[nodiscard]] std::int64_t end(std::int64_t count) const { return count * (thread + 1) / threads; }
};

// What a node needs besides its sources.
struct Operands {
  const Kernels& kernels;
  PackedMatrix matrix{};
  PackedMatrix next_matrix{};  // Of the following product, if there is one.
  Quantizer quantizer{};
  Normalisation norm{};
  Rotation rotation{};
  const llama::Visibility* visibility = nullptr;
  float scale = 0;
  float cap = 0;
  std::atomic<int> tasks_taken = 0;
  std::atomic<int> threads_done = 0;
};

// Their sources are listed in order; those in brackets may be null.
void run_quantize(Operands& operands, ggml_tensor* node, Share share);   // Rows.
void run_multiply(Operands& operands, ggml_tensor* node, Share share);   // Rows, [bias], [residual].
void run_look_up(Operands& operands, ggml_tensor* node, Share share);    // The packed matrix, row numbers.
void run_normalise(Operands& operands, ggml_tensor* node, Share share);  // Rows, weight, [bias].
void run_activate(Operands& operands, ggml_tensor* node, Share share);   // Gate and up, or only GELU's rows.
void run_zero_angles(Operands& operands, ggml_tensor* node, Share share);  // None.
void run_rotate(Operands& operands, ggml_tensor* node, Share share);       // Heads, each token's angles.
void run_attend(Operands& operands, ggml_tensor* node, Share share);       // Queries, keys, values, [sinks].

}  // namespace millrace::engine::cpu
