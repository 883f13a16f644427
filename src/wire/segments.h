#pragma once

#include <algorithm>

#include "base/segment.h"
#include "wire/frame.h"

// Converts segments to and from their form in messages.
namespace millrace::wire {

inline SegmentId message_for(SegmentName name) { return {name.high, name.low}; }
inline SegmentName name_in(const SegmentId& id) { return {id.high(), id.low()}; }

inline SegmentSpan message_for(const Segment& segment) {
  return {message_for(segment.name), segment.begin, segment.end, segment.is_checkpoint};
}
inline Segment segment_in(const SegmentSpan& span) {
  return {name_in(span.name()), span.begin(), span.end(), span.is_checkpoint()};
}

inline std::vector<SegmentSpan> message_for(std::span<const Segment> segments) {
  std::vector<SegmentSpan> spans;
  spans.reserve(segments.size());
  for (const Segment& segment : segments) spans.push_back(message_for(segment));
  return spans;
}
inline std::vector<Segment> segments_in(std::span<const SegmentSpan> spans) {
  std::vector<Segment> segments(spans.size());
  std::ranges::transform(spans, segments.begin(), segment_in);
  return segments;
}

// A table's struct may be missing from a message, and then counts as all zeros.
template <typename Struct>
Struct value_of(const std::unique_ptr<Struct>& member) {
  return member ? *member : Struct();
}

}  // namespace millrace::wire
