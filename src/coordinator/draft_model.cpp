#include "coordinator/draft_model.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace millrace::coordinator {

void DraftModel::order(wire::DraftT order, std::function<void(schedule::Drafted)> on_drafted) {
  orders_[order.request] = {order.order, std::move(on_drafted)};
  if (std::ssize(order.tokens) + order.count > usable_context()) return give_up_soon(order.request);
  order.stage = stage_;
  pool_.cluster.send_to_stage(stage_, std::move(order));
}

void DraftModel::cancel(schedule::RequestId request) {
  if (orders_.erase(request) == 0) return;
  wire::DraftT no_tokens;
  no_tokens.stage = stage_;
  no_tokens.request = request;
  pool_.cluster.send_to_stage(stage_, std::move(no_tokens));
}

Json DraftModel::describe() const { return describe_common(); }

void DraftModel::answer(schedule::Drafted drafted) {
  const auto found = orders_.find(drafted.request);
  if (found != orders_.end() && found->second.number == drafted.order)
    orders_.extract(found).mapped().on_drafted(std::move(drafted));
}

void DraftModel::give_up_soon(schedule::RequestId request) {
  tasks_.post([this, request, number = orders_.at(request).number] { answer({request, number}); });
}

void DraftModel::receive(const Stage& /*stage*/, wire::Message& message) {
  const wire::DraftedT* reply = message.AsDrafted();
  if (reply == nullptr) throw Error("it sent {} for a draft model", wire::EnumNameBody(message.type));
  schedule::Drafted drafted{.request = reply->request, .order = reply->order, .guess_s = reply->guess_s};
  for (const wire::Weighted& guess : reply->guesses) {
    if (guess.token() < 0 || guess.token() >= spec_->drafting->vocabulary)
      throw Error("it drafted a token that is not in the vocabulary");
    drafted.guesses.push_back({guess.token(), guess.value()});
  }
  answer(std::move(drafted));
}

void DraftModel::reroute() {
  const std::vector<const Stage*> stages = usable_stages(false);
  const StageId stage = stages.empty() ? 0 : stages.front()->id;
  set_usable_context(stage == 0 ? 0 : spec_->options.context_tokens, false);
  if (std::exchange(stage_, stage) == stage) return;
  for (const auto& [request, order] : orders_) give_up_soon(request);
}

}  // namespace millrace::coordinator
