#include <algorithm>

#include "target.h"
#include "wire/activations.h"
#include "wire/frame.h"

namespace millrace::fuzz {
namespace {

constexpr int kWidth = 40;

template <typename Body>
std::string frame_of(Body body) {
  const wire::Frame frame = wire::encode(std::move(body));
  return {frame.begin(), frame.end()};
}

}  // namespace

std::vector<std::string> seeds() {
  wire::JoinT join;
  join.name = "worker";
  wire::AssignT assign;
  assign.parts.push_back(std::make_unique<wire::PartT>());
  wire::BatchT batch;
  batch.tokens = {1, 2, 3};
  batch.activation_bits = 8;
  wire::pack_activations(std::vector<float>(kWidth, 1), kWidth, batch.activation_bits, batch.activations);
  batch.passes.push_back(std::make_unique<wire::PassT>());
  batch.passes[0]->opening = std::make_unique<wire::OpeningT>();
  batch.passes[0]->opening->logit_bias = {{7, 1}};
  const std::string heartbeat(wire::kFrameHeaderBytes, '\0');
  return {frame_of(join) + heartbeat + frame_of(assign), frame_of(batch)};
}

// In small pieces, as a socket might deliver them.
void feed(std::string_view bytes) {
  wire::FrameReader reader;
  while (!bytes.empty()) {
    const std::span<std::uint8_t> space = reader.space();
    const std::size_t count =
        bytes.copy(reinterpret_cast<char*>(space.data()), std::min<std::size_t>(space.size(), 61));
    bytes.remove_prefix(count);
    reader.received(count);
    for (wire::Message message; reader.next(message);) {
      const wire::BatchT* batch = message.AsBatch();
      if (batch != nullptr) wire::unpack_activations(batch->activations, kWidth, batch->activation_bits);
    }
  }
}

}  // namespace millrace::fuzz
