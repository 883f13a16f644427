#pragma once

#include "coordinator/managed_model.h"
#include "schedule/messages.h"

namespace millrace::coordinator {

// Passes a language model's orders for draft tokens to the worker that holds its draft model. Drafts only
// save time, so while that worker is missing every order is answered at once, with no tokens.
class DraftModel final : public ManagedModel {
 public:
  using ManagedModel::ManagedModel;

  // The order replaces any earlier order for the same request. `on_drafted` is never called before this
  // returns.
  void order(wire::DraftT order, std::function<void(schedule::Drafted)> on_drafted);
  void cancel(schedule::RequestId request);

  [[nodiscard]] RequestProgress progress(GenerationId /*id*/) const override { return {}; }
  [[nodiscard]] Json describe() const override;
  void reroute() override;
  void receive(const Stage& stage, wire::Message& message) override;
  [[nodiscard]] bool is_using(StageId /*stage*/) const override { return false; }
  [[nodiscard]] bool has_requests() const override { return false; }

 private:
  // An order for draft tokens that has not been answered yet.
  struct OpenOrder {
    std::uint64_t number = 0;
    std::function<void(schedule::Drafted)> on_drafted;
  };

  void answer(schedule::Drafted drafted);
  void give_up_soon(schedule::RequestId request);

  wire::TaskScope tasks_{pool_.executor};
  StageId stage_ = 0;  // The stage that takes orders; 0 while there is none.
  std::map<schedule::RequestId, OpenOrder> orders_;
};

}  // namespace millrace::coordinator
