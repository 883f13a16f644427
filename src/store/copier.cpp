#include "store/copier.h"

#include "wire/segments.h"

namespace millrace::store {
namespace {

constexpr int kPacedCopies = 2;  // How many segments are on their way at once.
constexpr int kHurriedCopies = 16;

FileKey key_of(const wire::WantedT& wanted) {
  return {wire::name_in(wire::value_of(wanted.segment).name()), wanted.begin_layer, wanted.end_layer};
}

}  // namespace

void Copier::add(wire::CopyT order) {
  if (order.bytes_per_s > 0) bytes_per_s_ = order.bytes_per_s;
  hurries_ |= order.bytes_per_s <= 0;
  std::ranges::move(order.wanted, std::back_inserter(queue_));
  go_on();
}

void Copier::cancel() {
  for (const auto& wanted : std::exchange(queue_, {})) store_.report_on(key_of(*wanted));
  ++cancellations_;
}

void Copier::tick() {
  allowed_bytes_ = std::min(allowed_bytes_, 0.0) + bytes_per_s_ * wire::kTickS;
  go_on();
}

void Copier::go_on() {
  const auto may_begin = [&] {
    return backlog_bytes_ < kUsualBacklogBytes &&
           (hurries_ ? under_way_ < kHurriedCopies : under_way_ < kPacedCopies && allowed_bytes_ > 0);
  };
  for (; !queue_.empty() && may_begin(); queue_.pop_front()) {
    ++under_way_;
    exchange_.gather(*queue_.front(), [this, key = key_of(*queue_.front()), cancellations = cancellations_](
                                          SegmentBytes bytes, bool /*is_fetched*/) {
      --under_way_;
      if (!hurries_) allowed_bytes_ -= static_cast<double>(bytes.size());
      if (cancellations == cancellations_) store_.put(key.name, std::move(bytes), 0);
      store_.report_on(key);
      go_on();
    });
  }
  if (queue_.empty() && under_way_ == 0) hurries_ = false;
}

}  // namespace millrace::store
