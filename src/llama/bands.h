#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "llama/graph_rewriter.h"

// A GPU's attention takes a box: some sequences, each with the same number of queries and of keys. A real
// batch is ragged, and no two are alike. So it is cut into lanes, and lanes of about one size share a box,
// which is a band. A few sets of bands can then hold most batches, and a graph that is built for one set can
// be replayed.
namespace millrace::llama {

// How a device's attention gets at a sequence's keys, which lie anywhere in the cache.
enum class Reach : std::uint8_t {
  kListed,    // The kernel reads the keys through a list of cells.
  kGathered,  // The keys are copied together first. A very long sequence is read in place, through a mask.
  // Even long sequences are copied. This is for a quantized cache, where CUDA would convert every cell
  // between the keys.
  kAlwaysGathered,
};

// Up to this many tokens, each further one makes a GPU's matmuls slower, so such a batch is not padded.
inline constexpr int kExactTokens = 8;

// No band has more copied keys than this, unless it has only one lane.
inline constexpr int kMostGatheredKeys = 1 << 14;

// How many keys beyond kMostGatheredKeys may be copied from a quantized cache, with a context of this length.
int extra_gathered_keys(int context);

struct CellRange {
  int begin = 0;
  int end = 0;
};

// Consecutive tokens of one sequence.
struct Lane {
  int first = 0;  // The index of the lane's first token in the batch.
  int tokens = 0;
  int keys = 0;                    // The number of keys that at least one of the lane's tokens sees.
  std::optional<CellRange> place;  // The cells that hold those keys, if the keys are to be read in place.
};

// The dimensions of one attention call, which takes several lanes padded to the same size.
struct Band {
  int lanes = 0;
  int tokens = 0;  // Query tokens in each lane.
  int keys = 0;    // Keys in each lane.
  // Set if the band's single lane reads `keys` consecutive cells in place, starting at this one.
  std::optional<int> first_cell;
};

struct Bands {
  std::vector<Band> bands;
  // Whether there is a single band, whose lanes hold the batch's tokens in their original order.
  bool in_order = false;

  [[nodiscard]] std::int64_t pairs() const;  // The number of query-key pairs in all bands.
};

struct LanePosition {
  int band = 0;
  int lane = 0;
};

// Rounds a number of tokens or lanes up to one of the sizes that graphs are built for.
int regular_size(int count);

std::vector<Lane> lanes_of(const Visibility& visibility, Reach reach);
// Chooses bands that hold `lanes`, for a batch that is padded to `batch_tokens` and a cache of `cells` cells.
Bands bands_for(std::span<const Lane> lanes, int batch_tokens, int cells, Reach reach);
// Assigns each lane a position in the bands. Returns nothing if the bands cannot hold them all.
std::optional<std::vector<LanePosition>> find_lane_positions(const Bands& bands, std::span<const Lane> lanes);

}  // namespace millrace::llama
