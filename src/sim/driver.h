#pragma once

#include "sim/agenda.h"
#include "sim/clients.h"
#include "sim/recorder.h"
#include "sim/simulate.h"

namespace millrace::sim {

// The event loop behind simulate(). A policy adds its rules of execution; its links carry `Cargo`.
template <typename Cargo>
class Driver {
 public:
  Driver(const Driver&) = delete;
  virtual ~Driver() = default;

  Result run() {
    expect_arrival();
    begin();
    while (agenda_.has_event_by(recorder_.end_s()) && !is_done()) {
      const Event event = agenda_.next();
      recorder_.advance(agenda_.now());
      if (event.kind == Event::kArrival) {
        arrive();
      } else if (event.kind == Event::kRunEnds) {
        end_run(event.machine);
      } else if (event.machine == cluster::kCoordinator) {
        report(event.cargo);
      } else {
        receive(event.machine, event.cargo);
      }
    }
    return recorder_.finish(is_done());
  }

 protected:
  struct Event {
    enum Kind { kArrival, kDelivery, kRunEnds } kind;
    int machine = 0;
    Cargo* cargo = nullptr;
  };

  Driver(const plan::Problem& problem, const plan::Plan& plan, const Options& options)
      : problem_(problem),
        options_(options),
        clients_(problem.workload, options),
        recorder_(plan, options,
                  {[this] { return running(); }, [this](int machine) { return kv_share(machine); }}) {}

  virtual void begin() = 0;
  virtual void arrive() = 0;
  virtual void receive(int machine, Cargo* cargo) = 0;
  virtual void end_run(int machine) = 0;
  virtual void report(Cargo* cargo) = 0;  // Called when `cargo` has reached the coordinator.
  [[nodiscard]] virtual std::size_t open_requests() const = 0;
  [[nodiscard]] virtual int running() const = 0;
  [[nodiscard]] virtual double kv_share(int machine) = 0;

  [[nodiscard]] virtual bool has_more_requests() const { return !clients_.exhausted(); }

  void expect_arrival() {
    if (clients_.is_open_loop() && !clients_.exhausted())
      agenda_.add(clients_.next_arrival_s(), {Event::kArrival});
  }

  void begin_run(int machine, double seconds, int decodes, int prompt_tokens) {
    recorder_.run(machine, seconds, decodes, prompt_tokens);
    agenda_.add(agenda_.now() + seconds, {Event::kRunEnds, machine});
  }

  const plan::Problem& problem_;
  const Options& options_;
  Clients clients_;
  Recorder recorder_;
  Agenda<Event> agenda_;

 private:
  [[nodiscard]] bool is_done() const { return !has_more_requests() && open_requests() == 0; }
};

Result simulate_millrace(const plan::Problem& problem, const plan::Plan& plan, const Options& options);
Result simulate_helix(const plan::Problem& problem, const plan::Plan& plan, const Options& options);

}  // namespace millrace::sim
