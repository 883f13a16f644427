#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <random>

namespace millrace::sim {

// Draws what Python's random.Random(seed).randrange(bound) does. Helix's published runs took their requests
// that way, and over ten minutes on a slow cluster the sample moves the result by several percent.
class PythonRandom {
 public:
  explicit PythonRandom(std::uint64_t seed) : engine_(seeded(seed)) {}

  std::uint32_t below(std::uint32_t bound) {
    while (true) {
      const auto value = static_cast<std::uint32_t>(engine_() >> std::countl_zero(bound));
      if (value < bound) return value;
    }
  }

 private:
  static constexpr std::size_t kWords = std::mt19937::state_size;

  // A seed sequence that gives an engine exactly the state in `words`.
  struct State {
    using result_type = std::uint32_t;
    std::array<std::uint32_t, kWords> words{};

    template <typename Iterator>
    void generate(Iterator first, Iterator /*last*/) {
      std::ranges::copy(words, first);
    }
  };

  // The Mersenne Twister's seeding by an array of words (Matsumoto and Nishimura, 2002).
  static std::mt19937 seeded(std::uint64_t seed) {
    State state;
    auto& words = state.words;
    const auto folded = [&](std::size_t i, std::uint32_t factor) {
      return (words[i - 1] ^ words[i - 1] >> 30) * factor;
    };
    words[0] = 19'650'218;
    for (std::uint32_t i = 1; i < kWords; ++i) words[i] = folded(i, 1'812'433'253) + i;

    std::uint32_t at = 1;
    const auto stir = [&](std::uint32_t factor, std::uint32_t addend) {
      words[at] = (words[at] ^ folded(at, factor)) + addend;
      if (++at < kWords) return;
      words[0] = words.back();
      at = 1;
    };
    for (std::uint32_t i = 0; i < kWords; ++i) {
      const std::uint32_t part = seed >> 32 == 0 ? 0 : i % 2;
      stir(1'664'525, static_cast<std::uint32_t>(seed >> 32 * part) + part);
    }
    for (std::uint32_t i = 1; i < kWords; ++i) stir(1'566'083'941, -at);
    words[0] = 1U << 31;
    return std::mt19937(state);
  }

  std::mt19937 engine_;
};

}  // namespace millrace::sim
