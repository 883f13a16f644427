#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/group_share.h"
#include "wire/messages_generated.h"

namespace millrace::wire {

inline constexpr std::uint32_t kProtocol = 8;
inline constexpr std::size_t kMaxFrameBytes = 128 << 20;
inline constexpr std::size_t kChunkBytes = 1 << 20;

using Message = BodyUnion;

// A frame is its length in 8 little-endian bytes, then a FlatBuffer padded to a multiple of 8.
// A frame of length 0 is a heartbeat.
inline constexpr std::size_t kFrameHeaderBytes = 8;
using Frame = std::vector<std::uint8_t>;

Frame encode_message(Message message);
// Reads a frame without its header. Throws Error if that is not a valid message.
Message decode_message(std::span<const std::uint8_t> body);

template <typename Body>
Message message_of(Body body) {
  Message message;
  message.Set(std::move(body));
  return message;
}

template <typename Body>
Frame encode(Body body) {
  return encode_message(message_of(std::move(body)));
}

inline GroupShare share_in(const std::unique_ptr<ShareT>& share) {
  return share ? GroupShare{share->weights, share->member} : GroupShare{};
}

inline std::unique_ptr<ShareT> message_for(const GroupShare& share) {
  if (share.is_whole()) return nullptr;
  return std::make_unique<ShareT>(ShareT{.weights = share.weights, .member = share.member});
}

// Cuts a stream of bytes into verified messages.
class FrameReader {
 public:
  // Returns the buffer for the next bytes. Call received() after writing to it.
  std::span<std::uint8_t> space();
  void received(std::size_t bytes) { end_ += bytes; }

  // False until a whole message has arrived. Throws Error if the stream is not valid frames.
  bool next(Message& message);

 private:
  std::vector<std::uint8_t> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace millrace::wire
