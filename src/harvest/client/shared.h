#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

// Values for memory that processes share. A writer may be frozen or killed at any instruction, so no reader
// ever waits for one. All-zero bytes are a valid empty state.
namespace millrace::harvest {

// The last N values that one writer at a time has stored.
template <typename T, std::size_t N = 4>
class Published {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) % 8 == 0);

 public:
  void store(const T& value) {
    const std::uint64_t next = count_.load(std::memory_order_relaxed) + 1;
    Words words;
    std::memcpy(words.data(), &value, sizeof value);
    std::atomic_thread_fence(std::memory_order_release);
    for (std::size_t i = 0; i < words.size(); ++i)
      cells_[next % N][i].store(words[i], std::memory_order_relaxed);
    count_.store(next);
  }

  [[nodiscard]] T load() const {
    for (;;) {
      const std::uint64_t number = count_.load();
      const T value = read(number);
      if (intact(number)) return value;
    }
  }

  // Returns the values that are still held, oldest first.
  [[nodiscard]] std::vector<T> recent() const {
    std::vector<T> values;
    const std::uint64_t last = count_.load();
    for (std::uint64_t age = std::min<std::uint64_t>(last, N); age-- > 0;) {
      const T value = read(last - age);
      if (intact(last - age)) values.push_back(value);
    }
    return values;
  }

 private:
  using Words = std::array<std::uint64_t, sizeof(T) / 8>;

  [[nodiscard]] T read(std::uint64_t number) const {
    Words words;
    for (std::size_t i = 0; i < words.size(); ++i)
      words[i] = cells_[number % N][i].load(std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_acquire);
    T value;
    std::memcpy(static_cast<void*>(&value), words.data(), sizeof value);
    return value;
  }

  [[nodiscard]] bool intact(std::uint64_t number) const { return count_.load() - number < N - 1; }

  std::atomic<std::uint64_t> count_;
  std::atomic<std::uint64_t> cells_[N][sizeof(T) / 8];
};

// A string of at most N bytes; a longer one is cut at the start of a UTF-8 character. It is not atomic, so it
// is written before whatever announces it to readers.
template <std::size_t N>
class Text {
 public:
  void assign(std::string_view text) {
    std::size_t size = std::min(text.size(), N);
    while (size > 0 && size < text.size() && (text[size] & 0xc0) == 0x80) --size;
    bytes_ = {};
    text.copy(bytes_.data(), size);
  }

  [[nodiscard]] std::string str() const { return {bytes_.data(), strnlen(bytes_.data(), N)}; }

 private:
  std::array<char, N> bytes_;
};

}  // namespace millrace::harvest
