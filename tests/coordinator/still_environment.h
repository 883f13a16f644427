#pragma once

#include "coordinator/environment.h"

namespace millrace::coordinator {

struct KeptLine final : Line {
  explicit KeptLine(wire::Message* last = nullptr) : last(last) {}

  void send(wire::Message /*message*/) override {}
  void send_last(wire::Message message) override {
    if (last != nullptr) *last = std::move(message);
  }

  wire::Message* last;
};

struct StillEnvironment final : Environment {
  [[nodiscard]] double now_s() const override { return 0; }
  void post(Task /*task*/) override {}
  void offload(Work /*kind*/, std::function<Task()> /*work*/) override {}
  [[nodiscard]] plan::Outcome answer(const Question& /*question*/) const override { return plan::NoFit{}; }
};

}  // namespace millrace::coordinator
