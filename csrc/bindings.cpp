// The module unstall._native. Only backends/native uses it; src/unstall/_native.pyi has its signatures.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <thread>

#include "executor.h"
#include "lossless.h"

namespace nb = nanobind;
using namespace unstall;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Weight = std::tuple<std::string, int, int, Array<const uint8_t>>;

template <class T>
Span<T> span(const Array<T>& array) {
    return {array.data(), array.size()};
}
Span<const uint8_t> span(const nb::bytes& bytes) { return {static_cast<const uint8_t*>(bytes.data()), bytes.size()}; }

struct SharedMachine {
    std::shared_ptr<Machine> machine;
};

// Keeps the weights' arrays alive for as long as the executor reads them.
using Named = std::vector<std::pair<std::string, Fields>>;

struct BoundExecutor {
    BoundExecutor(const SharedMachine& shared, const Fields& limits, const std::vector<Fields>& buffers,
                  const std::vector<Weight>& weights, const Named& ops, const std::vector<Fields>& pools,
                  const Named& stores)
        : arrays(weights), executor(shared.machine, {limits, buffers, describe(weights), ops, pools, stores}) {}

    static std::vector<WeightDescription> describe(const std::vector<Weight>& weights) {
        std::vector<WeightDescription> described;
        for (const auto& [encoding, rows, columns, bytes] : weights)
            described.push_back({encoding, rows, columns, span(bytes)});
        return described;
    }

    std::vector<Weight> arrays;
    Executor executor;
};

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which would abort the
// process on reaching nanobind's frames. Such a thread sleeps here until the process ends, as it does from Python 3.14.
void take_gil(PyThreadState* state) {
    struct Trap {
        bool set = true;
        ~Trap() {
            while (set) std::this_thread::sleep_for(std::chrono::hours(1));
        }
    } trap;
    PyEval_RestoreThread(state);
    trap.set = false;
}

template <class Work>
void without_gil(const Work& work) {
    std::exception_ptr error;
    PyThreadState* state = PyEval_SaveThread();
    try {
        work();
    } catch (...) {
        error = std::current_exception();
    }
    take_gil(state);
    if (error) std::rethrow_exception(error);
}

}  // namespace

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // a model that is still open at exit is no fault
    module.def("instruction_sets", instruction_sets);
    module.def("request_amx", request_amx);
    module.def("packed_bytes", [](const std::string& encoding, int rows, int columns) {
        return packed_bytes(encoding_named(encoding), rows, columns);
    });
    module.def("neuron_bytes", [](const std::string& encoding, int rows, int columns) {
        return neuron_bytes(encoding_named(encoding), rows, columns);
    });

    nb::class_<SharedMachine>(module, "Machine")
        .def("__init__",
             [](SharedMachine* self, const std::string& instruction_set, int threads,
                const std::vector<std::pair<int, std::vector<int>>>& described) {
                 std::vector<Node> nodes;
                 for (const auto& [count, cpus] : described) nodes.push_back({count, cpus});
                 new (self) SharedMachine{std::make_shared<Machine>(instruction_set, threads, nodes)};
             })
        .def(
            "pack",
            [](SharedMachine& self, const Array<const uint8_t>& source, const std::string& source_kind, int columns,
               const Array<const float>& importance, const std::string& encoding, const Array<uint8_t>& out) {
                without_gil([&] {
                    self.machine->pack(span(source), source_named(source_kind), columns, span(importance),
                                       encoding_named(encoding), span(out));
                });
            })
        .def("pack_lossless",
             [](SharedMachine& self, const Array<const uint8_t>& source, const std::string& source_kind, int columns,
                const Array<uint8_t>& out, size_t exceptions_at) {
                 size_t end = 0;
                 without_gil([&] {
                     end = pack_lossless(*self.machine, span(source), source_named(source_kind), columns, span(out),
                                         exceptions_at);
                 });
                 return end;
             })
        .def("rest", [](SharedMachine& self) { self.machine->pool.rest(); })
        .def("rouse", [](SharedMachine& self) { self.machine->pool.rouse(); })
        .def("split_panels",
             [](SharedMachine& self, const Array<const uint8_t>& panels, const std::string& encoding, int rows,
                int columns, const Array<uint8_t>& out) {
                 without_gil([&] {
                     self.machine->split_panels(span(panels), encoding_named(encoding), rows, columns, span(out));
                 });
             })
        .def("time_reading",
             [](SharedMachine& self, const Array<const uint8_t>& memory, int streams, int prefetch_distance) {
                 double seconds = 0;
                 without_gil([&] { seconds = self.machine->time_reading(span(memory), streams, prefetch_distance); });
                 return seconds;
             });

    using Integers = Array<const int32_t>;
    nb::class_<BoundExecutor>(module, "Executor")
        .def(nb::init<const SharedMachine&, const Fields&, const std::vector<Fields>&, const std::vector<Weight>&,
                      const Named&, const std::vector<Fields>&, const Named&>())
        .def("run",
             [](BoundExecutor& self, const Integers& tokens, const Integers& positions, const Integers& starts,
                const Integers& page_tables, const std::vector<int32_t>& copies, const Integers& reads,
                const Integers& writes, const nb::bytes& draws, const nb::bytes& operands, const Array<float>& results,
                size_t first, size_t stop) {
                 const StepArrays arrays{
                     span(tokens), span(positions), span(starts), span(page_tables), {copies.data(), copies.size()},
                     span(reads),  span(writes),    span(draws),  span(operands),    span(results)};
                 std::vector<int32_t> drawn;
                 without_gil([&] { drawn = self.executor.run(arrays, first, stop); });
                 return drawn;
             })
        .def(
            "buffer",
            [](BoundExecutor& self, size_t index) {
                const Program& program = self.executor.program();
                const Buffer& buffer = program.buffers.at(index);
                const size_t rows = size_t(buffer.outputs ? program.step_draws : program.step_tokens);
                return nb::ndarray<nb::numpy, float>(buffer.row(0), {rows, size_t(buffer.width)}, nb::handle(),
                                                     {int64_t(buffer.stride), 1});
            },
            nb::rv_policy::reference_internal)
        .def("time_ops", [](BoundExecutor& self, bool on) { return self.executor.time_ops(on); })
        .def("record_inputs",
             [](BoundExecutor& self, bool on) {
                 nb::list recorded;  // as bytes, since a large mixture has tens of millions of sums
                 for (std::vector<double>& sums : self.executor.record_inputs(on)) {
                     recorded.append(nb::bytes(sums.data(), sums.size() * sizeof(double)));
                     sums = std::vector<double>();
                 }
                 return recorded;
             })
        .def("cache_bytes", [](const BoundExecutor& self) { return self.executor.cache_bytes(); });
}
