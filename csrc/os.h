// Everything that differs between operating systems and processors, apart from the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace unstall::os {

// Zeroed, private to the process, and resident only once touched. Throws std::bad_alloc.
class Memory {
public:
    Memory() = default;
    explicit Memory(size_t bytes);
    Memory(Memory&& other) noexcept { swap(other); }
    Memory& operator=(Memory&& other) noexcept { return swap(other), *this; }
    ~Memory();

    template <class T = uint8_t>
    T* data() const {
        return static_cast<T*>(start_);
    }

private:
    void swap(Memory& other) noexcept;

    void *mapping_ = nullptr, *start_ = nullptr;
    size_t mapped_ = 0;
};

// What both the processor and the operating system support.
struct Features {
    bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx, neon_dot;
    bool slow_bf16;  // Intel's bfloat16 dot product does half the work a cycle of its float32 multiply-add
    bool streams_into_l1, quick_subnormals;  // as in kernels.h
};
Features features();

// The instruction sets that this processor runs, best first, whether or not a build has their kernels.
std::vector<std::string> runnable_sets();

// Linux lets a process use AMX only once it has asked, as every signal then takes 8 KB more of a stack. Returns 0, or
// the `errno` of a refusal.
int request_amx();

long process_id();

// The CPU that the calling thread is on, or -1. This and the next do something only on Linux.
int current_cpu();

// Narrows the calling thread's CPUs to those of them that are listed, if any are.
void keep_thread_on(const std::vector<int>& cpus);

// A pause for a thread that is spinning.
void relax();

// Rounds to the nearest and flushes subnormals while it lives, whatever the host program has chosen: a result must
// not depend on which thread computed it, and subnormals are very slow on some processors.
class FloatMode {
public:
    FloatMode();
    FloatMode(const FloatMode&) = delete;
    ~FloatMode();

private:
    uint64_t saved_;
};

}  // namespace unstall::os
