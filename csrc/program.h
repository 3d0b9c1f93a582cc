// A program as the executor holds it: checked once, with every name turned into a pointer.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "fields.h"
#include "machine.h"
#include "os.h"
#include "recurrent_kernels.h"
#include "routing.h"

namespace unstall {

struct WeightDescription {
    std::string encoding;  // or "vector": one row of plain float32
    int rows, columns;
    Span<const uint8_t> bytes;  // a matrix's must outlive the program
};

struct Description {
    Fields limits;
    std::vector<Fields> buffers;
    std::vector<WeightDescription> weights;
    std::vector<std::pair<std::string, Fields>> ops;
    std::vector<Fields> pools;
    std::vector<std::pair<std::string, Fields>> stores;
};

struct Buffer {
    float* values;
    int width;
    size_t stride;
    bool outputs;  // a row for each draw, not for each token

    float* row(int index) const { return values + size_t(index) * stride; }
};

// Pages that one page table refers to. A page has a place for each of the pool's stores of keys and values.
struct PagePool {
    int pages;
    int window;  // a step needs no page that lies further back than this; 0 in the first pool, which keeps them all
    size_t page_bytes = 0;
    os::Memory memory;
};

// ir/stores.py says what each kind is.
struct Store {
    enum Kind { history, key_values, latents, recent_inputs, head_states } kind;
    size_t pool;
    int kv_heads, head_size;
    CacheType type;
    size_t offset, head_bytes;  // in a page; of each KV head
    std::vector<int> shape;     // of a slot store, whose `offset` is in a slot
};

struct Op {
    enum Kind {
        embed, normalize, modulate, matmul, by_head, sparse_up, sparse_down, route, mix, angles, attend, convolve, recur,
        pick
    } kind;
    const Buffer *out, *source;
    Norm norm;
    bool accumulate;  // of the ops that are no matmul
    Matrix table;
    Linear linear;
    int first_column, columns;  // the part of `out` that a norm writes, or where a matmul's begins
    Sparse sparse;
    const Buffer* selector;
    float scale;
    enum Index { by_token, by_position, by_row } index;
    const float* scalar;  // or null
    const Buffer *looked_up, *projected;
    const float* frequencies;
    Attention attention;
    const Store* store;
    const Buffer* rotation;  // or null
    const Buffer *queries, *latents;  // of latent attention
    int heads;                        // of a matmul by head
    Convolution convolution;
    Recurrence recurrence;
    const Buffer* projection;
    Router router;
    Experts experts;
    const Buffer* routes;

    // Its source is normalised and rounded for a matmul.
    bool prepares_inputs() const { return kind == matmul || kind == by_head || kind == sparse_up; }
};

struct Program {
    explicit Program(const Description&);

    int vocabulary, context, step_tokens, step_draws;
    const Buffer* logits = nullptr;  // null in a partition of a model that leaves the draws to another
    std::vector<PagePool> pools;
    std::vector<Store> stores;
    os::Memory history;  // the token in each slot of the first pool
    int slots;
    size_t slot_bytes = 0;  // a slot has a place for each slot store, so that unused slots are never touched
    os::Memory states;
    size_t cache_bytes = 0;
    std::vector<Buffer> buffers;
    std::vector<os::Memory> memories;         // by buffer index; empty for one that shares an earlier buffer's
    std::vector<std::vector<float>> vectors;  // by weight index
    std::vector<Op> ops;
};

}  // namespace unstall
