// The module's calls over standard input and output, for builds that Python cannot load. remote.py is the other end.
// A value is a 64-bit length and that many bytes. Each array gets its own allocation, so that a sanitizer sees its
// ends.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "executor.h"
#include "lossless.h"

using namespace unstall;

namespace {

template <class T>
std::vector<T> array() {
    uint64_t bytes = 0;
    if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) return {};
    std::vector<T> values(bytes / sizeof(T));
    if (bytes && std::fread(values.data(), 1, bytes, stdin) != bytes) std::exit(2);
    return values;
}

std::string text() {
    const auto letters = array<char>();
    return {letters.begin(), letters.end()};
}

int number() { return int(array<double>().at(0)); }

Fields fields() {
    Fields result;
    for (int count = number(); count--;) {
        const std::string name = text();
        result[name] = array<double>().at(0);
    }
    return result;
}

template <class T>
Span<const T> span(const std::vector<T>& values) {
    return {values.data(), values.size()};
}

// An empty complaint, then the results; or else only the complaint.
template <class... Arrays>
void reply(const std::string& complaint, const Arrays&... results) {
    const auto send = [](const auto& values) {
        const uint64_t bytes = values.size() * sizeof values[0];
        std::fwrite(&bytes, sizeof bytes, 1, stdout);
        if (bytes) std::fwrite(values.data(), 1, bytes, stdout);
    };
    send(complaint);
    (send(results), ...);
    std::fflush(stdout);
}

void reply_with(double value) { reply("", std::vector<double>{value}); }

struct Runner {
    std::vector<std::shared_ptr<Machine>> machines;
    std::deque<std::vector<uint8_t>> weights;
    std::deque<Executor> executors;

    void pack() {
        Machine& machine = *machines.at(size_t(number()));
        const auto source = array<uint8_t>();
        const std::string from = text();
        const int columns = number();
        const auto importance = array<float>();
        const std::string to = text();
        auto out = array<uint8_t>();
        machine.pack(span(source), source_named(from), columns, span(importance), encoding_named(to),
                     {out.data(), out.size()});
        reply("", out);
    }

    void pack_lossless() {
        Machine& machine = *machines.at(size_t(number()));
        const auto source = array<uint8_t>();
        const std::string from = text();
        const int columns = number();
        auto out = array<uint8_t>();
        const size_t end = unstall::pack_lossless(machine, span(source), source_named(from), columns,
                                                  {out.data(), out.size()}, size_t(number()));
        reply("", out, std::vector<double>{double(end)});
    }

    void split_panels() {
        Machine& machine = *machines.at(size_t(number()));
        const auto panels = array<uint8_t>();
        const std::string encoding = text();
        const int rows = number(), columns = number();
        auto out = array<uint8_t>();
        machine.split_panels(span(panels), encoding_named(encoding), rows, columns, {out.data(), out.size()});
        reply("", out);
    }

    void open() {
        const auto machine = machines.at(size_t(number()));
        Description description{fields(), {}, {}, {}, {}, {}};
        for (int count = number(); count--;) description.buffers.push_back(fields());
        for (int count = number(); count--;)
            description.weights.push_back({text(), number(), number(), span(weights.emplace_back(array<uint8_t>()))});
        for (int count = number(); count--;) description.ops.push_back({text(), fields()});
        for (int count = number(); count--;) description.pools.push_back(fields());
        for (int count = number(); count--;) description.stores.push_back({text(), fields()});
        const size_t cache_bytes = executors.emplace_back(machine, description).cache_bytes();
        reply("", std::vector<double>{double(executors.size() - 1), double(cache_bytes)});
    }

    void run() {
        Executor& executor = executors.at(size_t(number()));
        const auto tokens = array<int32_t>(), positions = array<int32_t>(), starts = array<int32_t>();
        const auto tables = array<int32_t>(), copies = array<int32_t>();
        const auto reads = array<int32_t>(), writes = array<int32_t>();
        const auto draws = array<uint8_t>(), operands = array<uint8_t>();
        auto results = array<float>();
        const auto drawn = executor.run({span(tokens),
                                         span(positions),
                                         span(starts),
                                         span(tables),
                                         span(copies),
                                         span(reads),
                                         span(writes),
                                         span(draws),
                                         span(operands),
                                         {results.data(), results.size()}});
        reply("", drawn, results);
    }

    void answer(const std::string& call) {
        if (call == "pack") return pack();
        if (call == "pack_lossless") return pack_lossless();
        if (call == "split_panels") return split_panels();
        if (call == "open") return open();
        if (call == "run") return run();
        if (call == "request_amx") return reply_with(double(request_amx()));
        if (call == "instruction_sets") {
            std::string names;
            for (const std::string& name : instruction_sets()) names += name + " ";
            return reply("", names);
        }
        const std::string name = text();
        const int first = number();
        if (call == "packed_bytes") return reply_with(double(packed_bytes(encoding_named(name), first, number())));
        if (call == "neuron_bytes") return reply_with(double(neuron_bytes(encoding_named(name), first, number())));
        machines.push_back(std::make_shared<Machine>(name, first));
        reply_with(double(machines.size() - 1));
    }
};

}  // namespace

int main() {
#ifdef _WIN32  // or the streams would translate line ends
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    Runner runner;
    for (std::string call; !(call = text()).empty();) {
        try {
            runner.answer(call);
        } catch (const std::invalid_argument& error) {
            reply(error.what());
        }
    }
}
