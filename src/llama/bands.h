#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "llama/tuning.h"

// A GPU's attention takes a box: some sequences, each with the same number of queries and of keys. A real
// batch is ragged, and no two are alike. So it is cut into lanes, and lanes of about one size share a box,
// which is a band. A few sets of bands can then hold most batches, and a graph that is built for one set can
// be replayed.
namespace millrace::llama {

// How a device's attention gets at a sequence's keys, which lie anywhere in the cache.
enum class Reach : std::uint8_t {
  kListed,          // Through a list of cells.
  kGathered,        // They are copied together first. A very long sequence is read in place, through a mask.
  kAlwaysGathered,  // For a quantized cache, since CUDA would convert every cell that lies between them.
};

// Up to here, each further token makes a GPU's products slower, so such a batch is not padded.
inline constexpr int kExactTokens = 8;

// No band has more copied keys than this, unless it has only one lane.
inline constexpr int kMostGatheredKeys = 1 << 14;

// For a quantized cache and such a context, so many more than that may be copied.
int extra_gathered_keys(int context);

struct CellRange {
  int begin = 0;
  int end = 0;
};

// Consecutive tokens of one sequence.
struct Lane {
  int first = 0;  // In the batch.
  int tokens = 0;
  int keys = 0;                    // That any of them sees.
  std::optional<CellRange> place;  // Of those keys, if they are to be read where they lie.
};

struct Band {
  int lanes = 0;
  int tokens = 0;                 // In each lane,
  int keys = 0;                   // and likewise.
  std::optional<int> first_cell;  // If its one lane reads that many consecutive cells.
};

struct Bands {
  std::vector<Band> bands;
  bool in_order = false;  // There is one, whose lanes are the batch's tokens as they stand.

  [[nodiscard]] std::int64_t pairs() const;  // Of a query and a key.
};

struct Seat {
  int band = 0;
  int lane = 0;
};

// Rounds a number of tokens or lanes up to one of the sizes that graphs are built for.
int regular_size(int count);

std::vector<Lane> lanes_of(const Visibility& visibility, Reach reach);
// For a batch that is padded to `batch_tokens`, over a cache of `cells`.
Bands bands_for(std::span<const Lane> lanes, int batch_tokens, int cells, Reach reach);
// A seat for each lane, or nothing if the bands cannot hold them all.
std::optional<std::vector<Seat>> find_seats(const Bands& bands, std::span<const Lane> lanes);

}  // namespace millrace::llama
