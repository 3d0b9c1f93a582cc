// A stand-in for libcuda whose "GPU" is this process's memory. As on a GPU, to touch what is not mapped is a fault.
// It is compiled with the driver's own header, so a wrong name, structure or constant in the caller is refused.
#include <cuda.h>
#include <string.h>
#include <sys/mman.h>

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define IN_CONTEXT if (!pushed) return CUDA_ERROR_INVALID_CONTEXT
#define CONTEXT ((CUcontext)0x100000001)
#define STREAM ((CUstream)0x200000002)
#define GRAPH ((CUgraph)0x300000003)
#define EXECUTABLE ((CUgraphExec)0x400000004)
enum { kGranule = 4096, kMostMappings = 65536 };

// For the tests to read and set.
long long capacity, mapped, reserved, unreleased, maps_before_failure = -1, can_map = 1;
long long most_reserved = 1LL << 47, create_status, access_status;
long long graphs, executables, launches, capturing, broken;

static __thread int pushed;
static __thread CUstreamCaptureMode mode;
static struct { CUdeviceptr address; size_t size; } mappings[kMostMappings];

int thread_is_relaxed(void) { return mode == CU_STREAM_CAPTURE_MODE_RELAXED; }

CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused";
    if (error == CUDA_ERROR_NOT_READY) *text = "device not ready";
    return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index + 7, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    REQUIRE(device == 7);
    return *context = CONTEXT, CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context == CONTEXT);
    return ++pushed, CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
    IN_CONTEXT;
    return --pushed, *context = CONTEXT, CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED && device == 7);
    return *value = can_map, CUDA_SUCCESS;
}

static int is_on_gpu(CUmemLocation location) { return location.type == CU_MEM_LOCATION_TYPE_DEVICE && !location.id; }
static int is_plain(const CUmemAllocationProp* given) {
    CUmemAllocationProp plain;
    memset(&plain, 0, sizeof plain);
    plain.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    plain.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    return !memcmp(given, &plain, sizeof plain);
}
static int mapping_at(CUdeviceptr address) {
    int index = 0;
    while (index < kMostMappings && mappings[index].address != address) ++index;
    return index;
}
static void* nothing(CUdeviceptr address, size_t size, int flags) {
    return mmap((void*)address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    IN_CONTEXT;
    return *total = capacity, *free = capacity > mapped ? capacity - mapped : 0, CUDA_SUCCESS;
}
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* kind,
                                       CUmemAllocationGranularity_flags option) {
    REQUIRE(is_plain(kind) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return *size = kGranule, CUDA_SUCCESS;
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    REQUIRE(size && size % kGranule == 0 && !alignment && !wanted && !flags);
    if (reserved + (long long)size > most_reserved) return CUDA_ERROR_OUT_OF_MEMORY;
    return reserved += size, *address = (CUdeviceptr)nothing(0, size, 0), CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    REQUIRE(!munmap((void*)address, size));
    return reserved -= size, CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* memory, size_t size, const CUmemAllocationProp* kind,
                     unsigned long long flags) {
    REQUIRE(size && size % kGranule == 0 && is_plain(kind) && !flags);
    if (create_status) return create_status;
    if (mapped + (long long)size > capacity || !maps_before_failure--) return CUDA_ERROR_OUT_OF_MEMORY;
    return ++unreleased, *memory = size << 24, CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle memory) {
    REQUIRE(memory);
    return --unreleased, CUDA_SUCCESS;
}
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle memory,
                  unsigned long long flags) {
    REQUIRE(address % kGranule == 0 && memory == size << 24 && !offset && !flags);
    const int index = mapping_at(0);
    for (int other = 0; other < kMostMappings; ++other)
        REQUIRE(address >= mappings[other].address + mappings[other].size || mappings[other].address >= address + size);
    mappings[index].address = address, mappings[index].size = size;
    return mapped += size, CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access, size_t count) {
    REQUIRE(count == 1 && is_on_gpu(access->location) && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    if (access_status) return access_status;
    REQUIRE(mapping_at(address) < kMostMappings && !mprotect((void*)address, size, PROT_READ | PROT_WRITE));
    memset((void*)address, 0xFF, size);  // not a number
    return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    const int index = mapping_at(address);
    REQUIRE(index < kMostMappings && mappings[index].size == size);
    nothing(address, size, MAP_FIXED);
    mappings[index].address = mappings[index].size = 0;
    return mapped -= size, CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* given) {
    const CUstreamCaptureMode before = mode;
    return mode = *given, *given = before, CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    REQUIRE(!stream && thread_is_relaxed());
    return CUDA_SUCCESS;
}
CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == CU_STREAM_NON_BLOCKING);
    return *stream = STREAM, CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode how) {
    REQUIRE(stream == STREAM && how == CU_STREAM_CAPTURE_MODE_RELAXED && !capturing);
    return capturing = 1, broken = 0, CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    REQUIRE(stream == STREAM && capturing);
    capturing = 0, *graph = 0;
    if (broken) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    return ++graphs, *graph = GRAPH, CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    REQUIRE(graph == GRAPH && flags == CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    return ++executables, *executable = EXECUTABLE, CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) {
    REQUIRE(graph == GRAPH);
    return --graphs, CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(executable == EXECUTABLE && !stream);
    return ++launches, CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec executable) {
    REQUIRE(executable == EXECUTABLE);
    return --executables, CUDA_SUCCESS;
}
