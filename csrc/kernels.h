// The boundary between the executor and the inner loops, which are compiled once for each instruction set.
//
// Only plain data and static functions belong here. The linker keeps one copy of an ordinary inline function, and it
// might keep the one that was compiled for AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

namespace unstall {

constexpr int kLanes = 16;       // in a vector on every instruction set; so also the rows of a matrix in a panel
constexpr int kBlock = 32;       // columns of a panel that are stored together
constexpr int kSpan = 256;       // columns that share a factor in the encodings that have one
constexpr int kFewRows = 12;     // up to here, a product reads packed weights straight from memory
constexpr int kRowBlock = 96;    // the most rows in a product's task
constexpr int kPageSize = 32;    // tokens in a page of the KV cache
constexpr int kSegment = 256;    // keys in one partial softmax. Fixed, so that sharing them out changes no bit
constexpr int kQueryBlock = 24;  // the most queries in an attention task
constexpr int kMaxHeadSize = 256;
constexpr size_t kKernelScratch = 96 << 10;  // bytes that a product's or attention's task may use

template <class T>
static constexpr T divide_up(T count, T unit) {
    return (count + unit - 1) / unit;
}
template <class T>
static constexpr T round_up(T count, T unit) {
    return divide_up(count, unit) * unit;
}

// With AVX-512, whether weights that are far ahead are fetched into L1, and not only L2. That decodes about a tenth
// faster on a Zen 5, and a tenth slower on a Zen 4.
extern const bool streams_into_l1;

enum class Encoding { float32, bfloat16, float16, int8, int6, int4, q8_0, q4_0, q5_0, q4_k, q5_k, q6_k, rotated8 };
constexpr int kEncodings = 13;
enum class Activation { none, silu, relu, gelu, gelu_tanh };
enum class NormKind { none, rms, layer };

// Every vector of floats that a kernel is given can be read up to the next multiple of kBlock.
struct Norm {
    NormKind kind;
    float epsilon;
    const float* weight;
    const float* bias;  // or null
};

// Panels of kLanes rows, one row in each lane, so that a product needs no sums across lanes.
struct Matrix {
    const uint8_t* bytes;  // null: there is no such matrix
    size_t panel_bytes;
    int rows, columns;
    Encoding encoding;
};

struct Linear {
    Matrix weight, gate;
    const float *bias, *gate_bias;  // or null
    Activation activation;
    float soft_cap;  // 0: none
    bool accumulate;
};

struct MatmulTask {
    const Linear* linear;
    const uint8_t* inputs;  // all `input_rows` rows, as `prepare` left them
    int input_rows, first_row, rows;
    int streams;                    // as `streams_for` says, or 2 for one row
    int first_panel, panel_stride;  // far apart, so that consecutive tasks continue each stream
    float* out;                     // row 0
    size_t out_stride;
    uint8_t* scratch;
};

struct PackTask {
    const uint8_t* source;  // up to kLanes rows, one after another
    Encoding source_encoding;
    int rows, columns;
    const float* importance;  // of each column; null: all alike
    uint8_t* panel;
    float* scratch;  // 2 x kLanes x the padded columns
};

struct MatrixKernels {
    size_t header_bytes, block_bytes;  // a panel is a header, then a block for each kBlock columns
    size_t file_bytes;                 // 0 if it is packed from floats. Otherwise GGUF's blocks take this much
    int file_columns;                  // for this many columns, and a row is whole blocks
    size_t chunk_bytes;                // a prepared row takes this much
    int chunk_columns;                 // for each run of this many columns
    void (*pack)(const PackTask&);
    void (*decode_row)(const Matrix&, int row, float* values);
    void (*prepare)(const float* values, int columns, int row, int rows, uint8_t* inputs);
    void (*warm_up)(const MatmulTask&);  // starts to fetch the task's first weights
    void (*multiply)(const MatmulTask&);
};

// In a page, a KV head has its keys as (head_size, kPageSize), then its values as (kPageSize, padded head size).
struct Attention {
    int heads, kv_heads, head_size;
    int frequencies;  // of the rotation
    int window;       // 0 is none, as for the next two
    float soft_cap, clip, scale;
    const float* slopes;  // or null
    Norm query_norm, key_norm;
    size_t cache_offset, head_bytes;  // of this layer in a page; of each KV head
};

// A sequence's part of a step. The rows start at its first new token.
struct SequenceView {
    const Attention* attention;
    const float *qkv, *angles;  // a row of angles is the cosines, then the sines
    float* out;
    size_t qkv_stride, angles_stride, out_stride;
    int first_position;
    const int32_t* pages;
    uint8_t* cache;
    size_t page_bytes;
};

// Queries are counted token by token, and within a token over the heads that share `kv_head`.
struct QueryRange {
    int kv_head, first, count;
};

// A query's result over some keys: the weighted values, then a vector that holds the largest score and the weights'
// sum.
static constexpr int partial_floats(int head_size) { return round_up(head_size, kLanes) + kLanes; }

struct AttentionKernels {
    void (*store)(const SequenceView&, int token, int kv_head);
    void (*attend)(const SequenceView&, QueryRange, uint8_t* scratch);
    // The same in two stages, with the same bits. `partials` holds `count` results for each segment.
    void (*attend_segment)(const SequenceView&, QueryRange, int segment, float* partials, uint8_t* scratch);
    void (*merge_segments)(const SequenceView&, QueryRange, int segments, const float* partials, uint8_t* scratch);
};

// The sampler's passes over many scores. Each may overwrite its arrays up to the next multiple of kLanes.
struct ScoreKernels {
    float (*clean)(float* scores, int count);  // NaN becomes minus infinity; returns the largest
    void (*divide)(float* scores, int count, float divisor);
    double (*exponentiate)(const float* scores, int count, float largest, float* weights);  // returns their sum
    int (*collect)(const float* scores, int first, int stop, float floor, int32_t* tokens, float* kept);
    double (*weigh_above)(const float* scores, const float* weights, int count, float score);
    // The winner under noise among the scores of at least `floor`. Without `tokens`, a score's index is its token.
    int (*draw)(const float* scores, const int32_t* tokens, int count, float floor, uint64_t key);
};

struct NeuronKernels;  // sparse_kernels.h

struct Kernels {
    MatrixKernels matrices[kEncodings];
    int (*streams_for)(int rows);  // the panels that a task reads side by side, half of them the gate's if there is one
    AttentionKernels attention_float32, attention_float16;
    ScoreKernels scores;
    // Writes zeros up to the next multiple of kBlock. `out` may be `values`.
    void (*normalize)(const float* values, int count, const Norm&, float* out);
    void (*write_row)(const float* values, int count, float scale, bool accumulate, float* out);
    uint32_t (*read_memory)(const uint8_t* bytes, size_t count, int streams, int prefetch_distance);
    NeuronKernels (*neurons)(Encoding);
};

}  // namespace unstall
