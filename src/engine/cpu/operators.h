#pragma once

#include <ggml.h>

#include <atomic>
#include <vector>

#include "engine/cpu/kernels.h"
#include "engine/cpu/shares.h"
#include "llama/tuning.h"

// The kernels as nodes of a ggml graph. Each of ggml's threads calls one with its share of the work.
namespace millrace::engine::cpu {

// A product that a node computes. Those with the same input are computed by one node.
struct Factor {
  PackedMatrix matrix;
  const ggml_tensor* bias;  // May be null.
  const ggml_tensor* out;
};

// What a node needs besides its sources.
struct Operands {
  const Kernels& kernels;
  PackedMatrix matrix{};
  std::vector<Factor> factors;
  const Operands* next_products = nullptr;
  TaskShares* shares = nullptr;  // One for the graph.
  Normalisation norm{};
  Rotation rotation{};
  const llama::Visibility* visibility = nullptr;
  float scale = 0;
  float cap = 0;
  std::atomic<int> tasks_taken = 0;
  std::atomic<int> threads_done = 0;
};

// Their sources are listed in order; those in brackets may be null.
void run_quantize(Operands& operands, ggml_tensor* node, Share share);  // Rows.
void run_multiply(Operands& operands, ggml_tensor* node,
                  Share share);  // Rows, [residual], its factors' tensors.
void run_look_up(Operands& operands, ggml_tensor* node, Share share);    // The packed matrix, row numbers.
void run_normalise(Operands& operands, ggml_tensor* node, Share share);  // Rows, weight, [bias].
void run_activate(Operands& operands, ggml_tensor* node, Share share);   // Gate and up, or only GELU's rows.
void run_zero_angles(Operands& operands, ggml_tensor* node, Share share);  // None.
void run_rotate(Operands& operands, ggml_tensor* node, Share share);       // Heads, each token's angles.
void run_attend(Operands& operands, ggml_tensor* node, Share share);       // Queries, keys, values, [sinks].

}  // namespace millrace::engine::cpu
