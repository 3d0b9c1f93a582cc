#include "machine.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "os.h"

namespace unstall {

extern const Kernels kernels_portable, kernels_avx2, kernels_avxvnni, kernels_avx512, kernels_avx512vnni,
    kernels_avx512bf16, kernels_amx, kernels_neon;

const bool streams_into_l1 = os::features().streams_into_l1;
const bool codes_into_l1 = streams_into_l1 || os::features().amx;
const bool quick_subnormals = os::features().quick_subnormals;

namespace {

struct InstructionSet {
    const char* name;
    const Kernels* kernels;
};

const InstructionSet kBuiltSets[] = {
#ifdef UNSTALL_HAS_portable
    {"portable", &kernels_portable},
#endif
#ifdef UNSTALL_HAS_avx2
    {"avx2", &kernels_avx2},
#endif
#ifdef UNSTALL_HAS_avxvnni
    {"avxvnni", &kernels_avxvnni},
#endif
#ifdef UNSTALL_HAS_avx512
    {"avx512", &kernels_avx512},
#endif
#ifdef UNSTALL_HAS_avx512vnni
    {"avx512vnni", &kernels_avx512vnni},
#endif
#ifdef UNSTALL_HAS_avx512bf16
    {"avx512bf16", &kernels_avx512bf16},
#endif
#ifdef UNSTALL_HAS_amx
    {"amx", &kernels_amx},
#endif
#ifdef UNSTALL_HAS_neon
    {"neon", &kernels_neon},
#endif
};

std::vector<InstructionSet> usable_sets() {
#ifdef UNSTALL_EMULATED  // the tests build these kernels on stand-ins for their instructions
    return {std::begin(kBuiltSets), std::end(kBuiltSets)};
#else
    std::vector<InstructionSet> sets;
    for (const std::string& name : os::runnable_sets()) {
        for (const InstructionSet& set : kBuiltSets) {
            if (name == set.name) sets.push_back(set);
        }
    }
    require(!sets.empty(), "unstall was built for another processor alone. Build it again on this one");
    return sets;
#endif
}

// For the sizes, on which all sets agree. Asking the processor what it runs is slow in a virtual machine.
const Kernels& any_kernels() {
    static const Kernels& kernels = *usable_sets().front().kernels;
    return kernels;
}

const Kernels& kernels_named(const std::string& name) {
    for (const InstructionSet& set : usable_sets()) {
        if (name != set.name) continue;
        require(name != "amx" || request_amx() == 0, "the system does not let this process use AMX");
        return *set.kernels;
    }
    throw std::invalid_argument("this processor or build lacks the instruction set " + name);
}

int checked_threads(int threads, const std::vector<Node>& nodes) {
    require(threads >= 1 && threads <= kMaxThreads, "the number of threads is out of range");
    int64_t placed = 0;
    for (const Node& node : nodes) {
        require(node.threads >= 1, "a node has no thread");
        placed += node.threads;
    }
    require(nodes.empty() || placed == threads, "the nodes' threads do not add up");
    return threads;
}

struct Packing {
    Packer packer;
    size_t row_bytes;  // in the source
};

Packing packing_from(SourceKind kind, const EncodingKernels& format, size_t columns) {
    switch (kind) {
        case SourceKind::float32: return {format.from_floats, 4 * columns};
        case SourceKind::bfloat16:
        case SourceKind::float16: return {format.from_floats, 2 * columns};
        case SourceKind::code_blocks:
            return {format.from_codes, divide_up(columns, size_t(kBlock)) * sizeof(CodeBlock)};
        case SourceKind::gguf_blocks:
            return {format.from_gguf, columns / size_t(format.column_multiple) * format.gguf_bytes};
        case SourceKind::mxfp4_pairs: return {format.from_pairs, columns / 2 + columns / kBlock};
    }
    return {};
}

}  // namespace

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const InstructionSet& set : usable_sets()) names.push_back(set.name);
    return names;
}

int request_amx() {
#ifdef UNSTALL_EMULATED
    return 0;
#else
    return os::request_amx();
#endif
}

Encoding encoding_named(const std::string& name) {
    const Kernels& kernels = any_kernels();
    for (int row = 0; row < kernels.encoding_count; ++row) {
        if (name == kernels.encodings[row].name) return Encoding(row);
    }
    throw std::invalid_argument("the native kernels have no encoding " + name);
}

SourceKind source_named(const std::string& name) {
    if (name == "float32") return SourceKind::float32;
    if (name == "bfloat16") return SourceKind::bfloat16;
    if (name == "float16") return SourceKind::float16;
    if (name == "code_blocks") return SourceKind::code_blocks;
    if (name == "gguf_blocks") return SourceKind::gguf_blocks;
    if (name == "mxfp4_pairs") return SourceKind::mxfp4_pairs;
    throw std::invalid_argument("the native kernels cannot pack rows of " + name);
}

size_t packed_bytes(Encoding encoding, int rows, int columns) {
    require(rows >= 1 && rows <= kMaxSize && columns >= 1 && columns <= kMaxSize, "a matrix's shape is out of range");
    const EncodingKernels& format = any_kernels().encodings[int(encoding)];
    require(columns % format.column_multiple == 0, "a matrix's rows are not whole blocks of its encoding");
    const size_t blocks = size_t(divide_up(columns, kBlock)), runs = size_t(divide_up(columns, kBlock << format.shift));
    return size_t(divide_up(rows, kLanes)) *
           (format.header_bytes + blocks * format.block_bytes + runs * format.shared_bytes);
}

int shift_of(Encoding encoding) { return any_kernels().encodings[int(encoding)].shift; }

Machine::Machine(const std::string& instruction_set, int threads, const std::vector<Node>& nodes)
    : kernels(kernels_named(instruction_set)), pool(checked_threads(threads, nodes), nodes) {}

void Machine::pack(Span<const uint8_t> source, SourceKind source_kind, int columns, Span<const float> importance,
                   Encoding encoding, Span<uint8_t> out) {
    const EncodingKernels& format = kernels.encodings[int(encoding)];
    const size_t panel_bytes = packed_bytes(encoding, 1, columns);
    const Packing packing = packing_from(source_kind, format, size_t(columns));
    if (!packing.packer) throw std::invalid_argument(std::string(format.name) + " cannot be made from such rows");
    const size_t row_bytes = packing.row_bytes;
    require(source.size % row_bytes == 0 && source.size / row_bytes <= size_t(kMaxSize),
            "the source is not whole rows");
    const int rows = int(source.size / row_bytes);
    require(out.size == packed_bytes(encoding, rows, columns) && uintptr_t(out.data) % 4 == 0,
            "the packed rows do not fit their buffer");
    require(importance.size == 0 || importance.size == size_t(columns), "importance needs one value for each column");
    require(std::all_of(importance.data, importance.data + importance.size,
                        [](float x) { return x >= 0 && std::isfinite(x); }),
            "importance must be finite and not negative");
    const size_t scratch_floats = size_t(round_up(columns, kBlock)) * 2 * kLanes;
    const os::Memory scratch(size_t(pool.size()) * scratch_floats * sizeof(float));
    pool.run([&](Team& team) {
        team.each(divide_up(rows, kLanes), [&](int panel) {
            packing.packer(
                {source.data + size_t(panel) * kLanes * row_bytes, source_kind,
                 std::min(kLanes, rows - panel * kLanes), columns, importance.size ? importance.data : nullptr,
                 out.data + size_t(panel) * panel_bytes, scratch.data<float>() + size_t(team.index) * scratch_floats,
                 format.shift});
        });
    });
}

size_t neuron_bytes(Encoding encoding, int rows, int columns) {
    require(rows >= 1 && rows <= kMaxSize && columns >= 1 && columns <= kMaxSize, "a matrix's shape is out of range");
    const EncodingKernels& format = any_kernels().encodings[int(encoding)];
    if (!format.neurons) throw std::invalid_argument(std::string("the sparse kernels lack ") + format.name);
    return size_t(rows) * format.neurons->row_bytes(columns);
}

void Machine::split_panels(Span<const uint8_t> panels, Encoding encoding, int rows, int columns, Span<uint8_t> out) {
    require(panels.size == packed_bytes(encoding, rows, columns) && uintptr_t(panels.data) % 4 == 0 &&
                out.size == neuron_bytes(encoding, rows, columns),
            "the packed rows do not fit their buffer");
    const auto split = kernels.encodings[int(encoding)].neurons->split_panel;
    require(split != nullptr, "only codes are split from panels");
    const size_t panel_bytes = packed_bytes(encoding, 1, columns), out_bytes = neuron_bytes(encoding, kLanes, columns);
    pool.run([&](Team& team) {
        team.each(divide_up(rows, kLanes), [&](int panel) {
            split(panels.data + size_t(panel) * panel_bytes, std::min(kLanes, rows - panel * kLanes), columns,
                  out.data + size_t(panel) * out_bytes);
        });
    });
}

double Machine::time_reading(Span<const uint8_t> memory, int streams, int prefetch_distance) {
    require(streams >= 1 && prefetch_distance >= 0, "streams or the prefetch distance is out of range");
    const int tasks = 16 * pool.size();
    const size_t share = memory.size / size_t(tasks) / 64 * 64;
    const auto start = std::chrono::steady_clock::now();
    pool.run([&](Team& team) {
        team.each(tasks, [&](int task) {
            kernels.read_memory(memory.data + size_t(task) * share, share, streams, prefetch_distance);
        });
    });
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace unstall
