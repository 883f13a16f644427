#include "engine/cpu/multiplication.h"

#include <numeric>

#include "engine/cpu/packing.h"

namespace millrace::engine::cpu {
namespace {

// The usual tokens in a sweep, few enough that their sums stay in a core's nearest caches.
constexpr int kSweepTokens = 128;

// Tokens that go through one matrix together.
struct Sweep {
  int matrix;
  int first;  // An index into Routing::inputs and Routing::outputs.
  int count;
};

// The rows of the input and of the result, in order of the matrix that they go through. Each thread works
// them out for itself, which is quicker than waiting for one.
struct Routing {
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<Sweep> sweeps;
  std::vector<int> ends;  // For each matrix, where its rows end in `inputs` and `outputs`.

  void find(const Multiplication& work, const ggml_tensor* chosen, int rows) {
    inputs.resize(rows);
    outputs.resize(rows);
    ends.assign(work.matrices + 1, 0);
    if (chosen != nullptr) {
      sort_by_expert(*chosen, work.input_tokens < rows);
    } else {
      std::iota(inputs.begin(), inputs.end(), 0);
      outputs = inputs;
      for (int matrix = 0; matrix < work.matrices; ++matrix)
        ends[matrix] = rows / work.matrices * (matrix + 1);
    }
    sweeps.clear();
    for (int matrix = 0, first = 0; matrix < work.matrices; ++matrix) {
      while (first < ends[matrix]) {
        const int left = ends[matrix] - first;
        sweeps.push_back({matrix, first, left < kSweepTokens * 5 / 4 ? left : kSweepTokens});
        first += sweeps.back().count;
      }
    }
  }

  void sort_by_expert(const ggml_tensor& chosen, bool one_input) {
    const auto each = [&](const auto& visit) {
      for (int token = 0, row = 0; token < chosen.ne[1]; ++token) {
        const auto* experts = reinterpret_cast<const std::int32_t*>(row_at(&chosen, token));
        for (int i = 0; i < chosen.ne[0]; ++i) visit(experts[i], token, row++);
      }
    };
    each([&](int expert, int, int) {
      GGML_ASSERT(expert >= 0 && expert + 1 < std::ssize(ends));
      ++ends[expert + 1];
    });
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    each([&](int expert, int token, int row) {
      inputs[ends[expert]] = one_input ? token : row;
      outputs[ends[expert]++] = row;
    });
  }
};

struct Panel {
  const Multiplication::Factor* factor;
  int matrix;
  int number;

  [[nodiscard]] const std::byte* data() const {
    return factor == nullptr ? nullptr
                             : factor->matrix.data + matrix * bytes_of(factor->matrix) +
                                   number * factor->matrix.strip_bytes;
  }
  [[nodiscard]] int rows() const { return std::min(kPanelRows, factor->matrix.rows - number * kPanelRows); }
};

// The number of panels to multiply for each expert or head. A gate panel and its up panel count as one.
int panels_in(const Multiplication& work) {
  int panels = 0;
  for (const auto& factor : work.factors) panels += panels_of(factor.matrix);
  return work.gating ? panels / 2 : panels;
}

Panel panel_at(const Multiplication& work, int matrix, int number) {
  const auto* factor = work.factors.data();
  for (; number >= panels_of(factor->matrix); ++factor) number -= panels_of(factor->matrix);
  return {factor, matrix, number};
}

// Where this thread will begin in the following operator, if that is known.
Panel first_panel(const Multiplication* work, Share share) {
  if (work == nullptr || work->matrices > 1) return {};
  return panel_at(*work, 0, static_cast<int>(share.begin(panels_in(*work))));
}

void begin_sums(const Panel& panel, int tokens, float* sums) {
  std::fill_n(sums, tokens * kPanelRows, 0.0F);
  const ggml_tensor* bias = panel.factor->bias;
  for (int token = 0; bias != nullptr && token < tokens; ++token)
    std::copy_n(row_at(bias, panel.matrix % bias->ne[1]) + panel.number * kPanelRows, panel.rows(),
                sums + token * kPanelRows);
}

}  // namespace

// A task is one panel against one sweep.
void Multiplication::operator()(const ggml_tensor* node, Share share) const {
  thread_local Routing own_routing;
  Routing& routing = own_routing;
  routing.find(*this, node->src[kChosenPlace], static_cast<int>(ggml_nrows(node)));
  const int panels = panels_in(*this);
  const auto panel_of = [&](int task) {
    return panel_at(*this, routing.sweeps[task / panels].matrix, task % panels);
  };
  float* const sums = scratch_floats(std::size_t{3} * kSweepTokens * kPanelRows);
  const Panel afterwards = first_panel(following, share);

  shares.run(static_cast<int>(routing.sweeps.size()) * panels, share, [&](int task, int next_task) {
    const Sweep sweep = routing.sweeps[task / panels];
    const Panel panel = panel_of(task);
    const int column = panel.number * kPanelRows;
    const Placing placing{.sums = sums,
                          .places = &routing.outputs[sweep.first],
                          .count = sweep.count,
                          .values = panel.rows(),
                          .row_values = static_cast<std::size_t>(panel.factor->matrix.rows),
                          .residual = node->src[1] != nullptr ? floats(node->src[1]) + column : nullptr,
                          .out = floats(panel.factor->out) + column};
    const auto multiply = [&](const Panel& weights, const Panel& next, float* to) {
      begin_sums(weights, sweep.count, to);
      kernels.multiply({weights.factor->matrix, weights.data(), next.data(),
                        next.factor != nullptr ? next.factor->matrix.run_bytes : 0, node->src[0]->data,
                        input_tokens, &routing.inputs[sweep.first], sweep.count, to, &placing});
    };
    const Panel next = next_task < 0 ? afterwards : panel_of(next_task);
    if (gating) {
      const Panel partner{&factors[1], panel.matrix, panel.number};
      float* up = sums + sweep.count * kPanelRows;
      multiply(panel, partner, sums);
      multiply(partner, next, up);
      kernels.gate(*gating, sums, up, sums, sweep.count * kPanelRows);
    } else {
      multiply(panel, next, sums);
    }
    kernels.place(placing);
  });
}

}  // namespace millrace::engine::cpu
