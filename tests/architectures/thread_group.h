#pragma once

#include <algorithm>
#include <barrier>
#include <deque>
#include <thread>

#include "engine/engine.h"

namespace millrace {

// A group whose members are threads, as one engine.
class ThreadGroup final : public engine::Engine {
 public:
  ThreadGroup(const model::ModelFile& model, engine::Options options, const std::vector<int>& weights)
      : meeting_(std::ssize(weights)), offered_(weights.size()) {
    for (GroupShare share{weights}; share.member < share.members(); ++share.member) {
      options.group = &members_.emplace_back(*this, share);
      engines_.push_back(engine::load(model.divided(share), options));
    }
  }

  std::vector<std::span<const float>> run(std::span<const engine::BatchEntry> batch,
                                          const engine::LogitsHandler& on_logits) override {
    const auto others = start_others([&](Engine& engine) { engine.run(batch, {}); });
    return engines_[0]->run(batch, on_logits);
  }
  void copy_out(engine::SequenceId sequence, const Segment& segment) override {
    const auto others = start_others([&](Engine& engine) { engine.copy_out(sequence, segment); });
    engines_[0]->copy_out(sequence, segment);
  }
  void reserve(engine::SequenceId sequence, int layer, std::span<const Token> tokens) override {
    for (const auto& engine : engines_) engine->reserve(sequence, layer, tokens);
  }
  void copy_in(engine::SequenceId sequence, const Segment& segment, const SegmentBytes& bytes) override {
    for (const auto& engine : engines_) engine->copy_in(sequence, segment, bytes);
  }
  std::vector<engine::CopiedSegment> take_copies() override { return engines_[0]->take_copies(); }
  void release(engine::SequenceId sequence) override {
    for (const auto& engine : engines_) engine->release(sequence);
  }
  [[nodiscard]] bool has_room(std::span<const engine::BatchEntry> batch) const override {
    return engines_[0]->has_room(batch);
  }
  [[nodiscard]] int free_blocks() const override { return engines_[0]->free_blocks(); }
  [[nodiscard]] int row_values(int layer) const override { return engines_[0]->row_values(layer); }
  [[nodiscard]] LayerRange layers() const override { return engines_[0]->layers(); }
  [[nodiscard]] std::string kernels() const override { return engines_[0]->kernels(); }

 private:
  std::vector<std::jthread> start_others(const std::function<void(Engine&)>& work) {
    std::vector<std::jthread> others;
    for (const auto& engine : std::span(engines_).subspan(1)) others.emplace_back(work, std::ref(*engine));
    return others;
  }

  class Member final : public llama::Group {
   public:
    Member(ThreadGroup& group, GroupShare share) : group_(group), share_(std::move(share)) {}

    [[nodiscard]] const GroupShare& share() const override { return share_; }
    void all_reduce(std::span<const float> own, std::span<float> total) noexcept override {
      std::ranges::fill(total, 0.0F);
      meet(own, [&](int, auto term) { std::ranges::transform(total, term, total.begin(), std::plus{}); });
    }
    void gather(std::span<const float> own, std::span<std::vector<float>> others) noexcept override {
      meet(own, [&](int member, auto part) {
        if (member > 0 && !others.empty()) std::ranges::copy(part, others[member].begin());
      });
    }
    void check() const override {}

   private:
    template <typename Take>
    void meet(std::span<const float> own, const Take& take) {
      group_.offered_[share_.member] = own;
      group_.meeting_.arrive_and_wait();
      for (int member = 0; member < share_.members(); ++member) take(member, group_.offered_[member]);
      group_.meeting_.arrive_and_wait();
    }

    ThreadGroup& group_;
    GroupShare share_;
  };

  std::barrier<> meeting_;
  std::vector<std::span<const float>> offered_;
  std::deque<Member> members_;
  std::vector<std::unique_ptr<Engine>> engines_;
};

}  // namespace millrace
