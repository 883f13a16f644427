#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <limits>

#include "millrace/stage.h"
#include "millrace/task.h"

namespace nb = nanobind;

namespace millrace::harvest {
namespace {

// run() waits without the interpreter's lock, so that the task's other threads go on.
class PythonTask : public IterativeTask {
 public:
  explicit PythonTask(nb::handle hooks) : hooks_(hooks) {}

  void create() override { call("create"); }
  void init() override { call("init"); }
  void start() override { call("start"); }
  void pause() override { call("pause"); }
  bool step() override { return call("step"); }
  void stop() override { call("stop"); }
  bool save(const std::filesystem::path& folder) override { return call("save", &folder); }
  void restore(const std::filesystem::path& folder) override { call("restore", &folder); }

 private:
  bool call(const char* name, const std::filesystem::path* folder = nullptr) {
    const nb::gil_scoped_acquire lock;
    const nb::object hook = hooks_.attr(name);
    return (folder == nullptr ? hook() : hook(nb::bytes(folder->c_str()))).is(nb::handle(Py_True));
  }

  nb::handle hooks_;
};

// Marks come straight here from the caller: with cold caches, each Python frame between would cost
// microseconds.
struct PythonStage {
  std::shared_ptr<Stage> stage;  // Empty once closed.
  nb::object current_stream;

  void begin(const nb::str& label, std::optional<double> seconds) const {
    if (current_stream.is_valid()) {
      const auto address = nb::cast<std::uintptr_t>(current_stream());
      if (stage) stage->use_stream(reinterpret_cast<void*>(address));  // NOLINT(performance-no-int-to-ptr)
    }
    if (!stage) return;
    const auto name = nb::cast<std::string_view>(label);
    if (!seconds) return stage->begin_bubble(name);
    if (*seconds == std::numeric_limits<double>::infinity()) return stage->begin_open_bubble(name);
    stage->begin_timed_bubble(*seconds, name);
  }

  void end() const {
    if (stage) stage->end_bubble();
  }
};

struct PythonBubble {
  nb::object owner;
  const PythonStage* stage;
  nb::str label;
  std::optional<double> seconds;
};

// A plain CPython method: nanobind would pack the three unused arguments first, which doubles a mark's cost.
PyObject* exit_bubble(PyObject* self, PyObject* const* /*arguments*/, Py_ssize_t /*count*/) {
  if (nb::inst_ready(self)) nb::inst_ptr<PythonBubble>(self)->stage->end();
  Py_RETURN_NONE;
}

void bind(nb::module_& module) {
  static PyMethodDef bubble_methods[] = {
      {"__exit__", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(exit_bubble)), METH_FASTCALL,
       nullptr},
      {}};
  const PyType_Slot bubble_slots[] = {{Py_tp_methods, bubble_methods}, {}};
  nb::class_<SideTaskStatus>(module, "SideTaskStatus")
      .def_ro("name", &SideTaskStatus::name)
      .def_ro("state", &SideTaskStatus::state)
      .def_ro("steps", &SideTaskStatus::steps);
  nb::class_<StageActivity>(module, "StageActivity")
      .def_ro("connected", &StageActivity::connected)
      .def_ro("bubble_s", &StageActivity::bubble_s)
      .def_ro("harvested_s", &StageActivity::harvested_s)
      .def_ro("tasks", &StageActivity::tasks);
  nb::class_<PythonBubble>(module, "Bubble", nb::type_slots(bubble_slots))
      .def("__enter__",
           [](const PythonBubble& bubble) { bubble.stage->begin(bubble.label, bubble.seconds); });
  nb::class_<PythonStage>(module, "Stage")
      .def("__init__",
           [](PythonStage* self, int index, const std::string& device, const std::string& job,
              std::uint64_t memory_bytes, double slowdown_budget, double latency_budget_s, int stage_count) {
             const StageOptions options{index,           device,           job,        memory_bytes,
                                        slowdown_budget, latency_budget_s, stage_count};
             new (self) PythonStage{std::make_shared<Stage>(options)};
           })
      .def(
          "bubble",
          [](nb::pointer_and_handle<PythonStage> self, nb::str label, std::optional<double> seconds) {
            return PythonBubble{nb::borrow(self.h), self.p, std::move(label), seconds};
          },
          nb::arg("label"), nb::arg("seconds") = nb::none())
      .def("begin_bubble", &PythonStage::begin, nb::arg("label"), nb::arg("seconds") = nb::none())
      .def("end_bubble", &PythonStage::end)
      .def("end_step",
           [](const PythonStage& self) {
             if (self.stage) self.stage->end_step();
           })
      .def("use_stream",
           [](PythonStage& self, nb::callable current) { self.current_stream = std::move(current); })
      .def("activity",
           [](const PythonStage& self) { return self.stage ? self.stage->activity() : StageActivity{}; })
      .def("close", [](PythonStage& self) { self.stage.reset(); })
      .def("_resume",
           [](const PythonStage& self) {
             if (self.stage) self.stage->resume();
           })
      .def("_suspend", [](const PythonStage& self, double timeout_s) {
        const std::shared_ptr<Stage> stage = self.stage;  // Another thread may close it meanwhile.
        const nb::gil_scoped_release unlocked;
        return !stage || stage->suspend(timeout_s);
      });
  module.def("run", [](nb::handle hooks) {
    PythonTask task(hooks);
    const nb::gil_scoped_release unlocked;
    return run(task);
  });
}

}  // namespace
}  // namespace millrace::harvest

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_core, module) {
  // A stage that lasts as long as the trainer is not a leak worth a message at exit.
  nb::set_leak_warnings(false);
  millrace::harvest::bind(module);
}
