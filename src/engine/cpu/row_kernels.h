#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/simd.h"

// Norms, activations and rotation, one row at a time.
namespace millrace::engine::cpu {

static void normalise(const Normalisation& norm, const float* in, float* out, int count) {
  float mean = 0;
  if (norm.centred) {
    Floats sum{};
    for (int i = 0; i < count; i += kLanes) sum += load_some(in + i, count - i);
    mean = sum_of(sum) / count;
  }
  Floats squares{};
  int whole = 0;
  for (; whole + kLanes <= count; whole += kLanes) {
    const Floats centred = load(in + whole) - mean;
    squares = fused(centred, centred, squares);
  }
  float total = sum_of(squares);
  for (int i = whole; i < count; ++i) total += (in[i] - mean) * (in[i] - mean);
  const float scale = 1 / __builtin_sqrtf(total / count + norm.epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    Floats value = (load_some(in + i, left) - mean) * scale * load_some(norm.weight + i, left);
    if (norm.bias != nullptr) value += load_some(norm.bias + i, left);
    put_some(out + i, value, left);
  }
}

// GELU in its tanh form, computed as x times the logistic function of twice tanh's argument.
static inline Floats gelu_of(Floats x) {
  return x / (1.0F + exponential(x * fused(x * x, splat(-0.0713548163F), splat(-1.59576912F))));
}

static void gelu(const float* in, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) put_some(out + i, gelu_of(load_some(in + i, count - i)), count - i);
}

static void gate(const Gating& gating, const float* gate, const float* up, float* out, int count) {
  const auto each = [=](const auto& gated) {
    for (int i = 0; i < count; i += kLanes)
      put_some(out + i, gated(load_some(gate + i, count - i), load_some(up + i, count - i)), count - i);
  };
  if (gating.kind == Gating::Kind::kSilu)
    return each([](Floats x, Floats y) { return x * y / (1.0F + exponential(-x)); });
  if (gating.kind == Gating::Kind::kGelu) return each([](Floats x, Floats y) { return gelu_of(x) * y; });
  each([limit = splat(gating.limit), slope = gating.slope](Floats x, Floats y) {
    x = x < limit ? x : limit;
    y = greater(y < limit ? y : limit, -limit);
    return x * (y + 1.0F) / (1.0F + exponential(x * -slope));
  });
}

static void weigh(const float* rows, const float* weights, int terms, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) {
    Floats sum{};
    for (int term = 0; term < terms; ++term)
      sum = fused(load_some(rows + term * count + i, count - i), splat(weights[term]), sum);
    put_some(out + i, sum, count - i);
  }
}

static void rotate(const Rotation& rotation, const float* in, float* __restrict out, int count) {
  const int pairs = rotation.rotated / 2;
  const float* cosine = rotation.angles;
  const float* sine = cosine + pairs;
  if (rotation.split_halves) {
    for (int i = 0; i < pairs; ++i) out[i] = in[i] * cosine[i] - in[i + pairs] * sine[i];
    for (int i = 0; i < pairs; ++i) out[i + pairs] = in[i] * sine[i] + in[i + pairs] * cosine[i];
  } else {
    for (int i = 0; i < pairs; ++i) {
      out[2 * i] = in[2 * i] * cosine[i] - in[2 * i + 1] * sine[i];
      out[2 * i + 1] = in[2 * i] * sine[i] + in[2 * i + 1] * cosine[i];
    }
  }
  for (int i = 2 * pairs; i < count; ++i) out[i] = in[i];
}

}  // namespace millrace::engine::cpu
