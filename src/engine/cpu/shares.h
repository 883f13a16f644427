#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace millrace::engine::cpu {

// One thread's even part of some work.
struct Share {
  int thread;
  int threads;

  [[nodiscard]] std::int64_t begin(std::int64_t count) const { return count * thread / threads; }
  [[nodiscard]] std::int64_t end(std::int64_t count) const { return count * (thread + 1) / threads; }
};

// Divides tasks among threads with work stealing, since cores are seldom equally fast. Each thread works
// through its own share from the front, which keeps its reads in order, and then takes what is left of the
// others' from the back.
class TaskShares {
 public:
  // Every thread calls this once. It calls work(task, next), where `next` is the thread's probable next task,
  // or -1.
  template <typename Work>
  void run(int tasks, Share share, const Work& work) {
    if (share.threads == 1) {
      for (int task = 0; task < tasks; ++task) work(task, task + 1 < tasks ? task + 1 : -1);
      return;
    }
    const int lists = std::min(share.threads, kLists);
    for (int visit = 0; visit < std::min(lists, kMostVisits); ++visit) {
      const Share owner{(share.thread + visit) % lists, lists};
      const int first = static_cast<int>(owner.begin(tasks));
      const int count = static_cast<int>(owner.end(tasks)) - first;
      const bool own = visit == 0;
      // A thread claims half of what is left at a time, since an atomic addition stalls the reads in flight.
      for (int left = own ? count : 1; left > 0;) {
        const int wanted = (left + 1) / 2;
        const std::uint64_t before =
            taken_[owner.thread].both.fetch_add(own ? wanted : wanted * kOneFromBack, kRelaxed);
        const auto front = static_cast<int>(before % kOneFromBack);
        const auto back = static_cast<int>(before / kOneFromBack);
        left = count - front - back - wanted;
        const int begin = first + (own ? front : front + std::max(left, 0));
        const int end = first + (own ? count - back - std::max(left, 0) : count - back);
        for (int task = begin; task < end; ++task)
          work(task, task + 1 < end || (own && left > 0) ? task + 1 : -1);
      }
    }
    if (finished_.fetch_add(1, std::memory_order_acq_rel) + 1 < share.threads) return;
    for (int list = 0; list < lists; ++list) taken_[list].both.store(0, kRelaxed);
    finished_.store(0, kRelaxed);
  }

 private:
  static constexpr int kLists = 64;  // With more threads than this, several share a list of tasks.
  static constexpr int kMostVisits = 4;
  static constexpr std::uint64_t kOneFromBack = std::uint64_t{1} << 32;
  static constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

  struct alignas(64) Taken {
    std::atomic<std::uint64_t> both = 0;
  };
  Taken taken_[kLists];
  std::atomic<int> finished_ = 0;
};

}  // namespace millrace::engine::cpu
