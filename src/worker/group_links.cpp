#include "worker/group_links.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"

namespace millrace::worker {

void GroupLinks::attach(int member, std::unique_ptr<wire::Pipe> pipe) {
  const std::lock_guard lock(mutex_);
  if (!broken_) pipes_.try_emplace(member, std::move(pipe));
  changed_.notify_all();
}

void GroupLinks::fail(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (broken_.exchange(true)) return;
  cause_ = cause;
  for (const auto& [member, pipe] : pipes_) pipe->shut_down();
  changed_.notify_all();
}

void GroupLinks::check() const {
  if (!broken_) return;
  const std::lock_guard lock(mutex_);
  throw Error("its group has broken: {}", cause_);
}

void GroupLinks::begin() {
  for (wire::Pipe::Transfer& transfer : transfers_) transfer = {transfer.pipe};
  if (!transfers_.empty()) return;
  transfers_.resize(share_.members());
  partials_.resize(share_.members());
  // This wait needs no timeout. A member that cannot connect reports a broken group, and the coordinator then
  // unloads the stage here too.
  std::unique_lock lock(mutex_);
  for (int member = 0; member < share_.members(); ++member) {
    if (member == share_.member) continue;
    changed_.wait(lock, [&] { return broken_ || pipes_.contains(member); });
    if (!broken_) transfers_[member].pipe = pipes_.at(member).get();
  }
}

void GroupLinks::finish() noexcept {
  try {
    if (!broken_) wire::Pipe::transfer(transfers_);
  } catch (const Error& error) {
    fail(error.what());
  }
}

void GroupLinks::all_reduce(std::span<const float> own, std::span<float> total) noexcept {
  const double start_s = monotonic_seconds();
  begin();
  for (int member = 0; member < share_.members(); ++member) {
    if (member == share_.member) continue;
    partials_[member].resize(std::max(partials_[member].size(), own.size()));
    transfers_[member].out = std::as_bytes(own);
    transfers_[member].in = std::as_writable_bytes(std::span(partials_[member]).first(own.size()));
  }
  finish();
  const auto partial = [&](int member) {
    return member == share_.member || broken_ ? own.data() : partials_[member].data();
  };
  std::copy_n(partial(0), own.size(), total.begin());
  for (int member = 1; member < share_.members() && !broken_; ++member)
    std::transform(total.begin(), total.end(), partial(member), total.begin(), std::plus{});
  waited_s_ += monotonic_seconds() - start_s;
}

void GroupLinks::gather(std::span<const float> own, std::span<std::vector<float>> others) noexcept {
  const double start_s = monotonic_seconds();
  begin();
  if (share_.member > 0) transfers_[0].out = std::as_bytes(own);
  for (std::size_t member = 1; member < others.size(); ++member)
    transfers_[member].in = std::as_writable_bytes(std::span(others[member]));
  finish();
  waited_s_ += monotonic_seconds() - start_s;
}

void GroupLinks::announce(wire::StepT step) {
  const wire::Frame frame = wire::encode(std::move(step));
  begin();
  for (wire::Pipe::Transfer& transfer : std::span(transfers_).subspan(1))
    transfer.out = std::as_bytes(std::span(frame));
  finish();
  check();
}

void GroupLinks::follow(FollowerHandlers handlers) {
  follower_ = std::thread([this, handlers = std::move(handlers)] {
    try {
      while (true) {
        const wire::StepT step = await_step();
        take_turn_([&] { handlers.on_step(step); });
      }
    } catch (const Error& error) {
      fail(error.what());
      handlers.on_broken(error.what());
    }
  });
}

void GroupLinks::stop_following() {
  if (follower_.joinable()) follower_.join();
}

// Reads the leader's next step. It must not read past the frame, since the floats of all-reduces follow.
wire::StepT GroupLinks::await_step() {
  wire::Message message;
  const auto read = [&](std::size_t most) {
    const auto bytes = reader_.space().first(std::min(most, reader_.space().size()));
    begin();
    transfers_[0].in = std::as_writable_bytes(bytes);
    finish();
    check();
    reader_.received(bytes.size());
    return bytes;
  };
  auto left = flatbuffers::ReadScalar<std::uint64_t>(read(wire::kFrameHeaderBytes).data());
  while (!reader_.next(message) && left > 0) left -= read(left).size();
  if (message.AsStep() == nullptr) throw Error("the group's leader sent something other than a step");
  return std::move(*message.AsStep());
}

}  // namespace millrace::worker
