#include "llama/segment_copier.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "llama/tensor_parts.h"

namespace millrace::llama {
namespace {

TensorParts parts_of(const std::vector<Strip>& strips) {
  TensorParts parts;
  for (const Strip& strip : strips) {
    const auto add_rows = [&](std::size_t offset, std::size_t row_bytes) {
      for (std::size_t first = 0, count = 0; first < strip.rows.size(); first += count) {
        count = 1;
        while (first + count < strip.rows.size() && strip.rows[first + count] == strip.rows[first] + count)
          ++count;
        parts.add(strip.tensor, offset + strip.rows[first] * row_bytes, count * row_bytes);
      }
    };
    if (strip.transposed_rows == 0) {
      add_rows(strip.offset, strip.row_bytes);
      continue;
    }
    const std::size_t value_bytes = ggml_element_size(strip.tensor);
    for (std::size_t column = 0; column < strip.row_bytes; column += value_bytes)
      add_rows(strip.offset + column * strip.transposed_rows, value_bytes);
  }
  return parts;
}

// The bytes of a row that the member with this share holds, within a whole row of `whole` bytes.
std::vector<Interval> pieces_of(const Strip& strip, std::size_t whole, const GroupShare& share) {
  const auto bytes = static_cast<std::int64_t>(whole);
  if (!strip.split || share.is_whole()) return {{0, bytes}};
  Split split{.axis = 1, .units = strip.split->units, .segments = strip.split->segments};
  const std::int64_t total = std::reduce(split.segments.begin(), split.segments.end());
  for (std::int64_t& length : split.segments) length = length * bytes / total;
  return shard_of(split, share, 1).pieces;
}

// Calls `copy(own, stored, count)` for each run of bytes that has the offset `own` in a member's copy of the
// strip and `stored` in the stored form. Returns the size of the member's copy.
template <typename Copy>
std::size_t match_bytes(const Strip& strip, std::size_t whole_bytes, const GroupShare& share,
                        const Copy& copy) {
  const std::size_t whole_row = whole_bytes / strip.rows.size();
  const std::vector<Interval> pieces = pieces_of(strip, whole_row, share);
  std::size_t own = 0;
  const auto match = [&](std::size_t row, std::size_t column, std::size_t count) {
    copy(std::exchange(own, own + count), row * whole_row + column, count);
  };
  if (strip.transposed_rows == 0) {
    for (std::size_t row = 0; row < strip.rows.size(); ++row) {
      for (const Interval& piece : pieces) match(row, piece.begin, piece.size());
    }
    return own;
  }
  const auto value_bytes = static_cast<std::int64_t>(ggml_element_size(strip.tensor));
  for (const Interval& piece : pieces) {
    for (std::int64_t column = piece.begin; column < piece.end; column += value_bytes) {
      for (std::size_t row = 0; row < strip.rows.size(); ++row) match(row, column, value_bytes);
    }
  }
  return own;
}

}  // namespace

const GroupShare& SegmentCopier::share() const {
  static const GroupShare kWhole;
  return group_ != nullptr ? group_->share() : kWhole;
}

std::size_t SegmentCopier::whole_bytes(const Strip& strip) const {
  return strip.split ? strip.bytes() / share().of(strip.split->units).size() * strip.split->units
                     : strip.bytes();
}

void SegmentCopier::rearrange_states(const std::vector<Strip>& strips, char* bytes,
                                     bool to_stored_form) const {
  if (delta_size_ == 0 || delta_band_ == 1) return;
  // Each band is a matrix of keys by values, which ggml keeps transposed.
  const int rows = to_stored_form ? delta_size_ : delta_band_;
  const int columns = to_stored_form ? delta_band_ : delta_size_;
  std::vector<float> band(static_cast<std::size_t>(rows) * columns);
  const std::size_t band_bytes = std::span(band).size_bytes();
  for (const Strip& strip : strips) {
    char* next = std::exchange(bytes, bytes + strip.bytes());
    while (strip.is_state && next < bytes) {
      std::memcpy(band.data(), next, band_bytes);
      for (int column = 0; column < columns; ++column) {
        for (int row = 0; row < rows; ++row, next += sizeof(float))
          std::memcpy(next, &band[row * columns + column], sizeof(float));
      }
    }
  }
}

void SegmentCopier::stage_through(ggml_backend_t gpu, ggml_backend_buffer_type_t pinned, std::size_t bytes) {
  gpu_ = gpu;
  staging_.reset(ggml_backend_buft_alloc_buffer(pinned, bytes));
}

bool SegmentCopier::start_reading(const std::vector<Strip>& strips, LayerRange layers,
                                  const SegmentHandler& then) {
  if (!staging_) return false;
  const TensorParts parts = parts_of(strips);
  if (staged_bytes_ + parts.bytes() > ggml_backend_buffer_get_size(staging_.get())) return false;
  char* place = static_cast<char*>(ggml_backend_buffer_get_base(staging_.get())) + staged_bytes_;
  parts.get_later(gpu_, place);
  staged_bytes_ += parts.bytes();
  queued_.push_back({strips, layers, place, then});
  has_waited_ = false;
  return true;
}

void SegmentCopier::wait() {
  if (!std::exchange(has_waited_, true)) ggml_backend_synchronize(gpu_);
}

void SegmentCopier::collect() {
  if (!has_waited_) return;
  for (const Queued& copy : std::exchange(queued_, {}))
    copy.then(assemble(copy.strips, copy.layers, {copy.bytes}));
  staged_bytes_ = 0;
}

SegmentBytes SegmentCopier::read(const std::vector<Strip>& strips, LayerRange layers) const {
  // A group's pipes carry floats, so the bytes are held as such.
  const auto floats_for = [&](const GroupShare& member) {
    std::size_t bytes = 0;
    for (const Strip& strip : strips) bytes += match_bytes(strip, whole_bytes(strip), member, [](auto...) {});
    return std::vector<float>((bytes + sizeof(float) - 1) / sizeof(float));
  };
  std::vector<std::vector<float>> copies{floats_for(share())};
  parts_of(strips).get(reinterpret_cast<char*>(copies[0].data()));
  rearrange_states(strips, reinterpret_cast<char*>(copies[0].data()), true);
  if (group_ != nullptr) {
    const bool is_leader = share().member == 0;
    for (int member = 1; is_leader && member < share().members(); ++member)
      copies.push_back(floats_for({share().weights, member}));
    group_->gather(copies[0], std::span(copies).first(is_leader ? copies.size() : 0));
    group_->check();
    if (!is_leader) return {};
  }
  std::vector<const char*> members(copies.size());
  std::ranges::transform(copies, members.begin(),
                         [](const auto& copy) { return reinterpret_cast<const char*>(copy.data()); });
  return assemble(strips, layers, std::move(members));
}

SegmentBytes SegmentCopier::assemble(const std::vector<Strip>& strips, LayerRange layers,
                                     std::vector<const char*> members) const {
  SegmentBytes bytes{layers.begin, std::vector<std::string>(layers.size())};
  for (const Strip& strip : strips) {
    std::string& layer = bytes.layers[strip.layer - layers.begin];
    const std::size_t start = layer.size();
    layer.resize(start + whole_bytes(strip));
    for (int member = 0; member < std::ssize(members); ++member) {
      const auto copy = [&, from = members[member]](std::size_t own, std::size_t stored, std::size_t count) {
        std::memcpy(&layer[start + stored], from + own, count);
      };
      members[member] += match_bytes(strip, whole_bytes(strip), {share().weights, member}, copy);
    }
  }
  return bytes;
}

void SegmentCopier::write(std::vector<Strip> strips, const std::vector<Strip>& mtp, const SegmentBytes& bytes,
                          bool may_have_mtp) const {
  std::vector<std::size_t> sizes(bytes.layers.size());
  for (const Strip& strip : strips) sizes[strip.layer - bytes.first_layer] += whole_bytes(strip);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::size_t size = bytes.layers[i].size();
    if (size < sizes[i] || (size > sizes[i] && !(may_have_mtp && i + 1 == sizes.size())))
      throw InputError("a segment has {} bytes for layer {}, not {}", size, bytes.first_layer + i, sizes[i]);
  }

  strips.insert(strips.end(), mtp.begin(), mtp.end());
  const TensorParts parts = parts_of(strips);
  std::string own_bytes(parts.bytes(), 0);
  char* to = own_bytes.data();
  std::vector<std::string_view> unread(bytes.layers.begin(), bytes.layers.end());
  for (const Strip& strip : strips) {
    std::string_view& layer = unread[strip.layer - bytes.first_layer];
    if (layer.size() >= whole_bytes(strip)) {
      match_bytes(strip, whole_bytes(strip), share(),
                  [&](std::size_t own, std::size_t stored, std::size_t count) {
                    std::memcpy(to + own, &layer[stored], count);
                  });
      layer.remove_prefix(whole_bytes(strip));
    }
    to += strip.bytes();
  }
  rearrange_states(strips, own_bytes.data(), false);
  parts.set(own_bytes.data());
}

}  // namespace millrace::llama
