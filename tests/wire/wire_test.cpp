#include <gmock/gmock.h>

#include <cmath>
#include <list>
#include <thread>

#include "base/random.h"
#include "wire/activations.h"
#include "wire/client.h"

namespace millrace::wire {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// Answers every ping, on a thread of its own.
class Server : public testing::Test {
 protected:
  void TearDown() override {
    loop_.stop();
    thread_.join();
  }

  void adopt(std::unique_ptr<Channel> accepted) {
    ++admitted_;
    Channel& channel = *channels_.emplace_back(std::move(accepted));
    channel.set_handlers({.on_message = [&channel](Message&) { channel.send(encode(PingT{})); },
                          .on_failure = [](const Failure&) {}});
  }

  Key key_ = stretch("a token of sixteen characters");
  std::atomic<int> admitted_ = 0;
  Loop loop_;
  std::list<std::unique_ptr<Channel>> channels_;
  Listener listener_{loop_, key_, {"127.0.0.1", 0}, [this](auto channel) { adopt(std::move(channel)); }};
  Address address_ = listener_.address();
  std::thread thread_{[this] { loop_.run(); }};
};

TEST_F(Server, CarriesSmallAndLargeFrames) {
  Client client(key_, address_);
  const LinkSpeed speed = measure_link(client);
  EXPECT_GT(speed.latency_s, 0);
  EXPECT_GT(speed.bytes_per_s, 0);
  EXPECT_EQ(admitted_, 1);
}

TEST_F(Server, AdmitsNoOtherToken) {
  EXPECT_THAT([&] { Client(stretch("another token altogether"), address_); },
              ThrowsMessage<LinkError>(HasSubstr("wrong token")));
  EXPECT_EQ(admitted_, 0);
}

TEST_F(Server, IsGivenUpOnWhenItFreezes) {
  Client client(key_, address_);
  client.send(encode(PingT{}));
  client.receive<PingT>();
  loop_.stop();
  EXPECT_THAT([&] { client.receive<PingT>(); }, ThrowsMessage<LinkError>(HasSubstr("did not answer")));
}

TEST_F(Server, NamesAPortInUse) {
  Loop loop;
  EXPECT_THAT([&] { Listener(loop, key_, address_, {}); }, ThrowsMessage<Error>(HasSubstr("in use")));
}

bool feed(FrameReader& reader, std::uint8_t byte, Message& message) {
  reader.space()[0] = byte;
  reader.received(1);
  return reader.next(message);
}

TEST(Frames, ArriveAByteAtATimeBetweenHeartbeats) {
  Frame stream(kFrameHeaderBytes);
  const Frame frame = encode(RefusedT{.reason = "no"});
  stream.insert(stream.end(), frame.begin(), frame.end());
  FrameReader reader;
  Message message;
  for (std::size_t i = 0; i < stream.size(); ++i)
    EXPECT_EQ(feed(reader, stream[i], message), i + 1 == stream.size());
  EXPECT_EQ(message.AsRefused()->reason, "no");
}

TEST(Frames, AreRefusedWhenOversizedOrMalformed) {
  for (const Frame& bytes :
       {Frame{0, 0, 0, 0, 1, 0, 0, 0}, Frame{8, 0, 0, 0, 0, 0, 0, 0, 9, 9, 9, 9, 9, 9, 9, 9}}) {
    FrameReader reader;
    Message message;
    EXPECT_THROW(std::ranges::for_each(bytes, [&](auto byte) { feed(reader, byte, message); }), Error);
  }
}

TEST(Frames, AreRefusedWhenAVectorIsMisaligned) {
  flatbuffers::FlatBufferBuilder builder;
  // Three elements of four bytes, whose length claims one of eight.
  const auto halves = builder.CreateVector(std::vector<std::uint32_t>{1, 2, 3});
  flatbuffers::WriteScalar<flatbuffers::uoffset_t>(builder.GetCurrentBufferPointer(), 1);
  builder.TrackMinAlign(8);
  builder.Finish(CreateEnvelope(builder, Body::Step, CreateStep(builder, halves.o).Union()));

  FrameReader reader;
  const std::span<std::uint8_t> space = reader.space();
  flatbuffers::WriteScalar<std::uint64_t>(space.data(), builder.GetSize());
  std::ranges::copy(builder.GetBufferSpan(), space.begin() + kFrameHeaderBytes);
  reader.received(kFrameHeaderBytes + builder.GetSize());
  Message message;
  EXPECT_THAT([&] { reader.next(message); }, ThrowsMessage<Error>(HasSubstr("malformed")));
}

TEST(Activations, StayWithinHalfAStepOfEachGroup) {
  constexpr int kWidth = 72;  // Not a whole number of groups.
  Random random(1);
  std::vector<float> rows(3 * kWidth);
  for (float& value : rows) value = static_cast<float>(2 * random.uniform() - 1);
  rows[0] = 1e6;  // Past the range of a 16-bit float.
  for (const auto& [bits, step] : {std::pair{32, 0.0}, {16, 1.0 / 32767}, {8, 1.0 / 127}}) {
    std::vector<std::uint8_t> bytes;
    pack_activations(rows, kWidth, bits, bytes);
    const std::vector<float> back = unpack_activations(bytes, kWidth, bits);
    ASSERT_EQ(back.size(), rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i)
      EXPECT_NEAR(back[i], rows[i], 0.51 * step * (i < 32 ? 1e6 : 1));
    bytes.pop_back();
    EXPECT_THROW(unpack_activations(bytes, kWidth, bits), Error);
  }
}

TEST(Addresses, ParseOrSayWhy) {
  EXPECT_EQ(Address::parse(" [::1]:7070", "--join").text(), "[::1]:7070");
  for (const char* text : {"host", "host:", ":1", "host:70000", "http://host:1", "::1"}) {
    EXPECT_THAT([&] { Address::parse(text, "--join"); }, ThrowsMessage<InputError>(HasSubstr("--join")))
        << text;
  }
}

}  // namespace
}  // namespace millrace::wire
