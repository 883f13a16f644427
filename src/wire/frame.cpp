#include "wire/frame.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace millrace::wire {
namespace {

// Checks the vectors whose elements need 8-byte alignment. FlatBuffers' verifier checks only the alignment of
// a vector's 4-byte length.
bool has_aligned_vectors(const Envelope& envelope) {
  const auto is_aligned = [](const auto* vector) {
    return vector == nullptr || vector->size() == 0 ||
           reinterpret_cast<std::uintptr_t>(vector->Data()) % 8 == 0;
  };
  if (const Status* status = envelope.body_as_Status(); status != nullptr && status->stages() != nullptr) {
    return std::all_of(status->stages()->begin(), status->stages()->end(),
                       [&](const StageStatus* stage) { return is_aligned(stage->sent()); });
  }
  if (const Release* release = envelope.body_as_Release()) return is_aligned(release->sequences());
  if (const Step* step = envelope.body_as_Step()) return is_aligned(step->released());
  return true;
}

}  // namespace

Frame encode_message(Message message) {
  const BatchT* batch = message.AsBatch();
  flatbuffers::FlatBufferBuilder builder(4096 + (batch != nullptr ? batch->activations.size() : 0));
  builder.Finish(CreateEnvelope(builder, message.type, message.Pack(builder)));
  const std::uint64_t length = (builder.GetSize() + 7) / 8 * 8;
  Frame frame(kFrameHeaderBytes + length);
  flatbuffers::WriteScalar(frame.data(), length);
  std::memcpy(frame.data() + kFrameHeaderBytes, builder.GetBufferPointer(), builder.GetSize());
  return frame;
}

Message decode_message(std::span<const std::uint8_t> body) {
  flatbuffers::Verifier::Options limits;
  limits.max_tables = body.size() / 4;  // More would mean that one table is referred to many times.
  flatbuffers::Verifier verifier(body.data(), body.size(), limits);
  if (!VerifyEnvelopeBuffer(verifier) || !has_aligned_vectors(*GetEnvelope(body.data())))
    throw Error("a frame is malformed");
  EnvelopeT envelope;
  GetEnvelope(body.data())->UnPackTo(&envelope);
  if (envelope.body.value == nullptr) throw Error("a frame holds an unknown message");
  return std::move(envelope.body);
}

std::span<std::uint8_t> FrameReader::space() {
  constexpr std::size_t kRecordBytes = 16 << 10;  // The most that TLS delivers at once.
  if (begin_ > 0) {
    std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
  }
  // Grows with the bytes that arrive, not with the length that a header claims.
  if (buffer_.size() < end_ + kRecordBytes) buffer_.resize(end_ + kRecordBytes);
  return std::span(buffer_).subspan(end_);
}

bool FrameReader::next(Message& message) {
  while (end_ - begin_ >= kFrameHeaderBytes) {
    const auto length = flatbuffers::ReadScalar<std::uint64_t>(buffer_.data() + begin_);
    if (length > kMaxFrameBytes || length % 8 != 0) throw Error("a frame has the invalid length {}", length);
    if (end_ - begin_ < kFrameHeaderBytes + length) return false;
    const std::uint8_t* bytes = buffer_.data() + begin_ + kFrameHeaderBytes;
    begin_ += kFrameHeaderBytes + length;
    if (length == 0) continue;
    message = decode_message({bytes, length});
    return true;
  }
  return false;
}

}  // namespace millrace::wire
