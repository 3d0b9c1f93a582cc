#include "program.h"

#include <algorithm>
#include <cstring>

#include "op_reader.h"

namespace unstall {
namespace {

constexpr int kMaxStepTokens = 2048;  // a split that streams experts to its GPU takes steps this long

// A buffer may name an earlier one whose memory it shares, which is then as large as the largest of them needs.
void allocate_buffers(Program& program, const std::vector<Fields>& described) {
    std::vector<size_t> owners, bytes(described.size());
    for (size_t index = 0; index < described.size(); ++index) {
        FieldReader fields("a buffer", described[index]);
        const int width = fields.whole("width", 1, kMaxSize / 4);
        const bool outputs = fields.choice<bool>("rows", {{"tokens", false}, {"outputs", true}});
        // The kernels read a whole block from any column.
        const size_t stride = size_t(fields.whole("stride", round_up(width, kBlock) + kBlock));
        require(stride % kLanes == 0, "a buffer's rows are not aligned");
        const size_t owner = owners.emplace_back(fields.index("memory", index + 1));
        fields.finish();
        const size_t rows = size_t(outputs ? program.step_draws : program.step_tokens);
        bytes[owner] = std::max(bytes[owner], rows * stride * sizeof(float));
        program.buffers.push_back({nullptr, width, stride, outputs});
    }
    for (const size_t size : bytes) program.memories.push_back(size ? os::Memory(size) : os::Memory());
    for (size_t i = 0; i < owners.size(); ++i) program.buffers[i].values = program.memories[owners[i]].data<float>();
}

void read_pools(Program& program, const std::vector<Fields>& described) {
    for (const Fields& given : described) {
        FieldReader fields("a pool", given);
        const int window = program.pools.empty() ? 0 : fields.whole("window", 1);
        program.pools.push_back({fields.whole("pages", 1), window, 0, os::Memory()});
        fields.finish();
    }
}

// The last dimension is rounded up to whole vectors.
Store read_slot_store(Program& program, Store::Kind kind, FieldReader& fields) {
    Store store{};
    store.kind = kind;
    if (kind == Store::recent_inputs) {
        store.shape = {fields.whole("count", 1, kMaxTaps - 1), fields.whole("channels", 1, kMaxSize / kMaxTaps)};
    } else {
        store.shape = {fields.whole("heads", 1, 4096), fields.whole("key_size", 1, kMaxKeySize),
                       fields.whole("value_size", 1, 4096)};
    }
    fields.finish();
    size_t floats = size_t(round_up(store.shape.back(), kLanes));
    for (size_t axis = 0; axis + 1 < store.shape.size(); ++axis) floats *= size_t(store.shape[axis]);
    store.offset = program.slot_bytes;
    program.slot_bytes += floats * sizeof(float);
    return store;
}

CacheType read_cache_type(FieldReader& fields) {
    return fields.choice<CacheType>(
        "encoding", {{"operand", CacheType::float16}, {"float32", CacheType::float32}, {"int8", CacheType::int8}});
}

// Gives it a place in each page, for so many heads of so many values a token.
void place_in_pages(Store& store, PagePool& pool, int heads, int values) {
    const size_t count = size_t(kPageSize * values);
    if (store.type == CacheType::int8) store.head_bytes = kScaleBytes + count;
    else store.head_bytes = count * (store.type == CacheType::float32 ? 4 : 2);
    store.offset = pool.page_bytes;
    pool.page_bytes += size_t(heads) * store.head_bytes;
}

// By the names of the classes in ir/stores.py.
Store read_store(Program& program, const std::string& name, const Fields& given) {
    FieldReader fields(name, given);
    if (name == "RecentInputs") return read_slot_store(program, Store::recent_inputs, fields);
    if (name == "HeadStates") return read_slot_store(program, Store::head_states, fields);
    Store store{};
    store.pool = fields.index("pool", program.pools.size());
    PagePool& pool = program.pools[store.pool];
    if (name == "History") {
        store.kind = Store::history;
        require(store.pool == 0 && !program.history.data(), "a program has one history, which keeps every position");
        const size_t bytes = size_t(pool.pages) * kPageSize * sizeof(int32_t);
        program.history = os::Memory(bytes);
        program.cache_bytes += bytes;
    } else if (name == "KeyValues") {
        store.kind = Store::key_values;
        store.kv_heads = fields.whole("kv_heads", 1, 4096);
        store.head_size = fields.whole("head_size", 1, kMaxHeadSize);
        store.type = read_cache_type(fields);
        const int padded = round_up(store.head_size, kLanes);
        const int key = store.type == CacheType::int8 ? padded : store.head_size;
        place_in_pages(store, pool, store.kv_heads, key + padded);
    } else if (name == "Latents") {
        store.kind = Store::latents;
        store.head_size = fields.whole("size", 1, kMaxLatentSize);
        store.type = read_cache_type(fields);
        place_in_pages(store, pool, 1, round_up(store.head_size, kLanes));
    } else {
        throw std::invalid_argument("there is no store " + name);
    }
    fields.finish();
    return store;
}

void allocate_pages(Program& program) {
    for (PagePool& pool : program.pools) {
        // An odd number of 4 KiB, or a head's keys in all pages would compete for the same few sets of the cache.
        if (pool.page_bytes) pool.page_bytes = (divide_up<size_t>(pool.page_bytes, 4096) | 1) * 4096;
        require(pool.page_bytes <= SIZE_MAX / 2 / size_t(pool.pages), "the KV cache is too large");
        pool.memory = os::Memory(size_t(pool.pages) * pool.page_bytes);
        program.cache_bytes += size_t(pool.pages) * pool.page_bytes;
    }
}

void allocate_slots(Program& program) {
    if (!program.slot_bytes) return;
    require(size_t(program.slots) <= SIZE_MAX / 2 / program.slot_bytes, "the recurrent states are too large");
    const size_t bytes = size_t(program.slots) * program.slot_bytes;
    program.states = os::Memory(std::max(bytes, program.slot_bytes));  // with no slots, stores still need addresses
    program.cache_bytes += bytes;
}

}  // namespace

Program::Program(const Description& description) {
    FieldReader limits("a program", description.limits);
    vocabulary = limits.whole("vocabulary", 1);
    context = limits.whole("context", 1);
    step_tokens = limits.whole("step_tokens", 1, kMaxStepTokens);
    step_draws = limits.whole("step_draws", 1, kMaxStepRows);
    slots = limits.whole("slots", 0);
    read_pools(*this, description.pools);
    for (const auto& [name, fields] : description.stores) stores.push_back(read_store(*this, name, fields));
    require(history.data() != nullptr, "a program lacks its history");
    allocate_buffers(*this, description.buffers);
    for (const WeightDescription& weight : description.weights) {
        std::vector<float>& values = vectors.emplace_back();
        if (weight.encoding != "vector") continue;
        require(weight.columns >= 1 && weight.columns <= kMaxSize &&
                    weight.bytes.size == size_t(weight.columns) * sizeof(float),
                "a vector's bytes do not match its size");
        values.resize(size_t(round_up(weight.columns, kBlock) + kLanes));  // a vector can be read from any column
        std::memcpy(values.data(), weight.bytes.data, weight.bytes.size);
    }
    require(!description.ops.empty() && description.ops.size() < size_t(Team::kMaxPhases / 8),
            "a program has too many ops, or none");
    for (const auto& [name, fields] : description.ops) ops.push_back(read_op(*this, description.weights, name, fields));
    if (limits.has("logits")) {
        logits = &buffers[limits.index("logits", buffers.size())];
        require(logits->outputs && logits->width == vocabulary, "the logits' buffer has the wrong shape");
    }
    limits.finish();
    allocate_pages(*this);
    allocate_slots(*this);
}

}  // namespace unstall
