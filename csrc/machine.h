// A thread pool with the kernels of one instruction set, and the work that needs no model.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "sparse_kernels.h"

namespace unstall {

constexpr int kMaxThreads = 1024;
constexpr int kMaxSize = 1 << 24;  // of any one dimension, so that no product of sizes overflows

template <class T>
struct Span {
    T* data = nullptr;
    size_t size = 0;

    T& operator[](size_t index) const { return data[index]; }
};

inline void require(bool condition, const char* complaint) {
    if (!condition) throw std::invalid_argument(complaint);
}

// Those that this build has and this processor runs, best first.
std::vector<std::string> instruction_sets();

int request_amx();  // as in os.h

Encoding encoding_named(const std::string& name);
SourceKind source_named(const std::string& name);

// The same on every instruction set.
size_t packed_bytes(Encoding, int rows, int columns);
int shift_of(Encoding);  // as in EncodingKernels
size_t neuron_bytes(Encoding, int rows, int columns);  // with a row for each neuron

class Machine {
public:
    Machine(const std::string& instruction_set, int threads, const std::vector<Node>& nodes = {});

    // Packs whole rows into panels. `importance` is empty, or says what an error in each column costs.
    void pack(Span<const uint8_t> source, SourceKind, int columns, Span<const float> importance, Encoding,
              Span<uint8_t> out);

    // Turns packed panels of codes into a row for each neuron.
    void split_panels(Span<const uint8_t> panels, Encoding, int rows, int columns, Span<uint8_t> out);

    // The seconds that all threads take to read `memory` once.
    double time_reading(Span<const uint8_t> memory, int streams, int prefetch_distance);

    const Kernels& kernels;
    Pool pool;
};

}  // namespace unstall
