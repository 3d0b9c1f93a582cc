#include "os.h"

#include <cerrno>
#include <cstring>
#include <new>
#include <utility>

#ifdef _WIN32
#ifndef NOMINMAX  // MinGW's C++ library defines it
#define NOMINMAX
#endif
#include <intrin.h>
#include <windows.h>
#else
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#if defined(__x86_64__) || defined(_M_X64)
#define X86 1
#include <xmmintrin.h>
#ifndef _MSC_VER
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#endif
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace unstall::os {

#if defined(__SANITIZE_ADDRESS__)
// From the heap, where AddressSanitizer can see its ends.
Memory::Memory(size_t bytes) : mapping_(operator new(bytes, std::align_val_t(64))), start_(mapping_) {
    std::memset(start_, 0, bytes);
}
Memory::~Memory() { operator delete(mapping_, std::align_val_t(64)); }
#elif defined(_WIN32)
Memory::Memory(size_t bytes)
    : mapping_(VirtualAlloc(nullptr, bytes + 1, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE)), start_(mapping_) {
    if (!mapping_) throw std::bad_alloc();
}
Memory::~Memory() {
    if (mapping_) VirtualFree(mapping_, 0, MEM_RELEASE);
}
#else
Memory::Memory(size_t bytes) {
    constexpr size_t kHugePage = 2 << 20;
    const size_t alignment = bytes >= kHugePage ? kHugePage : 1;
    mapped_ = bytes + alignment;
    mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    start_ = static_cast<uint8_t*>(mapping_) + -reinterpret_cast<uintptr_t>(mapping_) % alignment;
#ifdef MADV_HUGEPAGE
    if (alignment == kHugePage) madvise(start_, bytes, MADV_HUGEPAGE);
#endif
}
Memory::~Memory() {
    if (mapping_) munmap(mapping_, mapped_);
}
#endif

void Memory::swap(Memory& other) noexcept {
    std::swap(mapping_, other.mapping_);
    std::swap(start_, other.start_);
    std::swap(mapped_, other.mapped_);
}

long process_id() {
#ifdef _WIN32
    return long(GetCurrentProcessId());
#else
    return long(getpid());
#endif
}

#ifdef __linux__
int current_cpu() { return sched_getcpu(); }

// A refusal leaves the thread where it may be. backends/native/numa.py has tried the same call, and reports it.
void keep_thread_on(const std::vector<int>& cpus) {
    cpu_set_t allowed[8192 / CPU_SETSIZE], kept[8192 / CPU_SETSIZE] = {};  // the most that Linux is built for
    if (sched_getaffinity(0, sizeof allowed, allowed) != 0) return;
    for (const int cpu : cpus) {
        if (CPU_ISSET_S(size_t(cpu), sizeof allowed, allowed)) CPU_SET_S(size_t(cpu), sizeof kept, kept);
    }
    sched_setaffinity(0, sizeof kept, kept);  // which refuses an empty set
}
#else
int current_cpu() { return -1; }
void keep_thread_on(const std::vector<int>&) {}
#endif

#ifdef X86
namespace {

struct Leaf {
    unsigned a, b, c, d;
};

Leaf cpuid(unsigned leaf, unsigned subleaf) {
    Leaf result{};
#ifdef _MSC_VER
    int words[4];
    __cpuidex(words, int(leaf), int(subleaf));
    std::memcpy(&result, words, sizeof result);
#else
    __cpuid_count(leaf, subleaf, result.a, result.b, result.c, result.d);
#endif
    return result;
}

// The register sets that the operating system saves.
unsigned saved_registers() {
#if defined(_MSC_VER) && !defined(__clang__)
    return unsigned(_xgetbv(0));
#else
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

}  // namespace

Features features() {
    Features found{};
    constexpr unsigned kFma = 1u << 12, kXsave = 1u << 27, kAvx = 1u << 28, kF16c = 1u << 29;
    if (cpuid(0, 0).a < 7 || !has(cpuid(1, 0).c, kFma | kXsave | kAvx | kF16c)) return found;
    const Leaf first = cpuid(7, 0), second = first.a >= 1 ? cpuid(7, 1) : Leaf{};
    constexpr unsigned kFoundation = 1u << 16, kDq = 1u << 17, kBw = 1u << 30, kVl = 1u << 31;
    found.avx2 = has(saved_registers(), 0x06) && has(first.b, 1u << 5);
    found.avx_vnni = found.avx2 && has(second.a, 1u << 4);
    found.avx512 = found.avx2 && has(saved_registers(), 0xE6) && has(first.b, kFoundation | kDq | kBw | kVl);
    found.avx512_vnni = found.avx512 && has(first.c, 1u << 11);
    found.avx512_bf16 = found.avx512_vnni && has(second.a, 1u << 5);
    constexpr unsigned kAmxTile = 1u << 24, kAmxInt8 = 1u << 25;
    found.amx = found.avx512_vnni && has(saved_registers(), 0x60000) && has(first.d, kAmxTile | kAmxInt8);
    found.slow_bf16 = cpuid(0, 0).b == 0x756E6547;  // "Genu", of GenuineIntel
    found.streams_into_l1 = !found.slow_bf16 && (cpuid(1, 0).a >> 20 & 0xFF) >= 26 - 15;  // AMD's family 26 is Zen 5
    found.quick_subnormals = cpuid(0, 0).b == 0x68747541;  // "Auth", of AuthenticAMD
    return found;
}

void relax() { _mm_pause(); }

FloatMode::FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x9FC0); }
FloatMode::~FloatMode() { _mm_setcsr(unsigned(saved_)); }

#elif defined(__aarch64__)

Features features() {
    Features found{};
#if defined(__APPLE__)
    found.neon_dot = true;  // on every Mac, though macOS 11 has no way to ask
#elif defined(__linux__)
    found.neon_dot = getauxval(AT_HWCAP) >> 20 & 1;
#elif defined(_WIN32)
    found.neon_dot = IsProcessorFeaturePresent(43);  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
#endif
    return found;
}

void relax() { asm volatile("isb" ::: "memory"); }  // `yield` does nothing on most cores

FloatMode::FloatMode() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(uint64_t(1) << 24) : "memory");
}
FloatMode::~FloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }

#else

Features features() { return {}; }
void relax() {}
FloatMode::FloatMode() : saved_(0) {}
FloatMode::~FloatMode() { (void)saved_; }

#endif

int request_amx() {
#if defined(X86) && defined(__linux__)
    constexpr long kRequestPermission = 0x1023, kTileData = 18;  // older headers lack their names
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 ? 0 : errno;
#else
    return ENOSYS;
#endif
}

std::vector<std::string> runnable_sets() {
    const Features found = features();
    std::vector<std::string> names;
    if (found.amx) names.push_back("amx");
    if (found.avx512_bf16 && !found.slow_bf16) names.push_back("avx512bf16");
    if (found.avx512_vnni) names.push_back("avx512vnni");
    if (found.avx512_bf16 && found.slow_bf16) names.push_back("avx512bf16");
    if (found.avx512) names.push_back("avx512");
    if (found.avx_vnni) names.push_back("avxvnni");
    if (found.avx2) names.push_back("avx2");
    if (found.neon_dot) names.push_back("neon");
    names.push_back("portable");
    return names;
}

}  // namespace unstall::os
