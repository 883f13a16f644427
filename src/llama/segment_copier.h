#pragma once

#include <ggml-cpp.h>

#include <functional>

#include "llama/cache_layout.h"
#include "llama/group.h"

namespace millrace::llama {

using SegmentHandler = std::function<void(SegmentBytes)>;

// Copies segments between a cache's strips and the form in which they are stored. In that form a layer is its
// strips one after another, each with whole rows, however a group divides them, a device transposes them or
// our kernels arrange them. All members of a group must make the same calls.
class SegmentCopier {
 public:
  // The last two are as in GraphTraits and GraphRewriter.
  SegmentCopier(Group* group, int delta_size, int delta_band)
      : group_(group), delta_size_(delta_size), delta_band_(delta_band) {}

  // Lets copies from `gpu` run behind its other work, through `bytes` of the pinned memory `pinned`.
  void stage_through(ggml_backend_t gpu, ggml_backend_buffer_type_t pinned, std::size_t bytes);

  // Queues a copy behind the GPU's work, for collect() to deliver. Returns false if that cannot be done.
  bool start_reading(const std::vector<Strip>& strips, LayerRange layers, const SegmentHandler& then);
  // Waits for the queued copies.
  void wait();
  // Delivers the queued copies if wait() has been called since the last of them was queued.
  void collect();

  // The device must be idle for these two. In a group only the leader gets the bytes.
  [[nodiscard]] SegmentBytes read(const std::vector<Strip>& strips, LayerRange layers) const;
  // Throws InputError unless the bytes fill the strips exactly. If the model has an MTP layer, the bytes of
  // its last layer may go on with that layer's rows. `mtp` are the strips for those, or none if the layer is
  // not run. They are filled with zeros if the bytes lack them, which costs only some drafts.
  void write(std::vector<Strip> strips, const std::vector<Strip>& mtp, const SegmentBytes& bytes,
             bool may_have_mtp) const;

 private:
  struct Queued {
    std::vector<Strip> strips;
    LayerRange layers;
    const char* bytes;
    SegmentHandler then;
  };

  [[nodiscard]] const GroupShare& share() const;
  [[nodiscard]] std::size_t whole_bytes(const Strip& strip) const;
  // Turns the states among this member's bytes for the strips into ggml's layout, or back.
  void rearrange_states(const std::vector<Strip>& strips, char* bytes, bool to_stored_form) const;
  // Puts the members' bytes for the strips, the leader's first, into the stored form.
  [[nodiscard]] SegmentBytes assemble(const std::vector<Strip>& strips, LayerRange layers,
                                      std::vector<const char*> members) const;

  Group* group_;
  int delta_size_;
  int delta_band_;
  ggml_backend_t gpu_ = nullptr;
  ggml_backend_buffer_ptr staging_;
  std::size_t staged_bytes_ = 0;
  std::vector<Queued> queued_;
  bool has_waited_ = true;
};

}  // namespace millrace::llama
