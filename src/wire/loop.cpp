#include "wire/loop.h"

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <list>
#include <thread>

namespace millrace::wire {

namespace asio = boost::asio;

struct Loop::State {
  asio::io_context context{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
  std::list<asio::signal_set> signals;
};

namespace {

void await_signal(asio::signal_set& signals, std::function<void(int)> handler) {
  signals.async_wait([&signals, handler = std::move(handler)](boost::system::error_code error, int signal) {
    if (error) return;
    await_signal(signals, handler);
    handler(signal);
  });
}

// Gives the calling thread the shortest time slice. A thread in the `background` also gets a small share of a
// busy core, and interrupts no other when it wakes.
void take_short_turns([[maybe_unused]] bool background) {
#ifdef __linux__
  // The kernel's sched_attr, which C libraries have only lately begun to declare.
  struct {
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t slice_ns, deadline_ns, period_ns;
  } attributes{};
  constexpr std::uint64_t kResetOnFork = 1;
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  // Only the default policy is changed. kResetOnFork keeps new threads and processes from inheriting the
  // short time slice, but is not set for a thread with a raised priority, since they would lose that priority
  // too.
  if (attributes.policy != SCHED_OTHER) return;
  if (attributes.nice >= 0) attributes.flags |= kResetOnFork;
  attributes.slice_ns = 100'000;
  if (background) {
    attributes.policy = SCHED_BATCH;
    attributes.nice = std::min(19, attributes.nice + 10);
  }
  syscall(SYS_sched_setattr, 0, &attributes, 0);
#endif
}

}  // namespace

Loop::Loop() : state_(std::make_unique<State>()) {}
Loop::~Loop() = default;

void Loop::run() { state_->context.run(); }
void Loop::run_one() { state_->context.run_one(); }
void Loop::stop() { state_->context.stop(); }
void Loop::post(Task task) { asio::post(state_->context, std::move(task)); }
asio::io_context& Loop::context() { return state_->context; }

void Loop::on_signals(const std::vector<int>& signals, std::function<void(int)> handler) {
  asio::signal_set& set = state_->signals.emplace_back(state_->context);
  for (const int signal : signals) set.add(signal);
  await_signal(set, std::move(handler));
}

void wake_promptly() { take_short_turns(false); }
void wake_patiently() { take_short_turns(true); }

struct Timer::State {
  explicit State(asio::io_context& context) : timer(context) {}
  asio::steady_timer timer;
  // Identifies the current wait, so that an older one is ignored. Asio cannot cancel a wait that has already
  // expired.
  std::uint64_t generation = 0;
};

Timer::Timer(Loop& loop) : state_(std::make_shared<State>(loop.context())) {}
Timer::~Timer() = default;

void Timer::after(double seconds, Task task) {
  state_->timer.expires_after(std::chrono::nanoseconds(static_cast<std::int64_t>(seconds * 1e9)));
  state_->timer.async_wait([weak = std::weak_ptr(state_), generation = ++state_->generation,
                            task = std::move(task)](boost::system::error_code) {
    const auto state = weak.lock();
    if (state && state->generation == generation) task();
  });
}

void Timer::cancel() {
  ++state_->generation;
  state_->timer.cancel();
}

struct Background::State {
  Loop loop;
  std::thread thread{[this] { loop.run(); }};
};

Background::Background() : state_(std::make_unique<State>()) {}

Background::~Background() {
  state_->loop.stop();
  state_->thread.join();
}

void Background::post(Task task) { state_->loop.post(std::move(task)); }

}  // namespace millrace::wire
