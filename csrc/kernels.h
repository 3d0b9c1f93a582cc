// The boundary between the executor and the inner loops, which are compiled once for each instruction set.
//
// A matmul multiplies a few rows of activations (one for each token) by a matrix of weights, which has a row for each
// output and a column for each input. The kernels use these words for its pieces:
//
//   lane     One of the 16 places in a vector.
//   panel    16 rows of the matrix, interleaved so that each lies in a lane of its own. A vector of weights times one
//            activation then adds to 16 outputs at once, and no sum across lanes is ever needed.
//   block    32 columns of a panel, stored together with their scales. A panel is a header, then its blocks.
//   span     256 columns: eight blocks.
//   chunk    A run of columns of one row of activations, in the form in which an encoding multiplies them.
//   tile     The innermost loop: P panels times R rows of activations, over one chunk, with its P x R sums in
//            registers. Each weight that is loaded serves R rows, and each activation P panels.
//   stream   A run of panels that a thread reads from start to end. It reads two or four side by side, as one would
//            keep too few requests in flight to use a core's share of the memory's bandwidth.
//   task     What a thread takes at a time: one panel from each stream, times up to kRowBlock rows.
//
// Only plain data and static functions belong here. The linker keeps one copy of an ordinary inline function, and it
// might keep the one that was compiled for AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

namespace unstall {

// The floats in an AVX-512 register. Narrower instruction sets make a vector of several registers, so that one source
// serves them all and packed weights are the same bytes everywhere.
constexpr int kLanes = 16;

// The columns in a block. Nearly every encoding has a scale for each 32, and activations are rounded in the same runs,
// so a block's products can be summed as integers and scaled once.
constexpr int kBlock = 32;

// The columns in a span. GGUF's K types have a float factor for each 256.
constexpr int kSpan = 256;

// Up to this many rows, a matmul waits for memory, so it decodes weights in registers as they arrive. Past it,
// arithmetic sets the pace, and decoding a chunk once into L1 pays. Two streams of 12 rows fill the 24 registers that
// AVX-512 has for sums, and 12 is a multiple of the height of every tile for many rows.
constexpr int kFewRows = 12;

// The most rows in a matmul's task. A task decodes its weights once, which more rows make cheaper. But its sums are
// read and written for every chunk, and for four panels those of 96 rows already take 24 KB.
constexpr int kRowBlock = 96;

// AMX multiplies this many rows at once, however few a task has left. So a matmul may read that many chunks past the end
// of its inputs, and drops what comes of them.
constexpr int kAmxRows = 16;
constexpr size_t kInputsOverrun = kAmxRows * 1024;

// AMX keeps few of a task's sums in L1 at a time, so its tasks may have more rows than kRowBlock.
constexpr int kAmxRowBlock = 128;

// The tokens in a page of the KV cache. A page's keys are transposed, so each element of a head is two whole vectors.
constexpr int kPageSize = 32;

// In an 8-bit KV cache, a head's page begins with two float16 scales for each token.
constexpr int kScaleBytes = 2 * kPageSize * 2;

// The keys in one partial softmax. It is fixed, so that sharing segments out among threads changes no bit.
constexpr int kSegment = 256;

// The most queries in an attention task, which reads each key and value once for all of them, and the largest head.
// Together they size the task's arrays, which must fit in its scratch memory.
constexpr int kQueryBlock = 96;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxLatentSize = 576;  // with its rotated key

// The bytes of scratch memory that each thread has for a task. The kernels that use it assert that it is enough.
constexpr size_t kKernelScratch = 768 << 10;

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
// The same for blocks of codes, which also gain a twentieth by it on the Xeons that have AMX.
extern const bool codes_into_l1;

// Whether a subnormal float is multiplied as quickly as any other. AMD's processors do that, and Intel's stall.
extern const bool quick_subnormals;

enum class Encoding : int {};  // a row of the table in kernels/table.cpp; `encoding_named` finds it
enum class Activation { none, silu, relu, gelu, gelu_tanh, relu2, clamped_swiglu };
enum class NormKind { none, rms, layer };
enum class GateKind { none, element, head };
enum class CacheType { float32, float16, int8 };

// Every vector of floats that a kernel is given can be read up to the next multiple of kBlock.
struct Norm {
    NormKind kind;
    float epsilon;
    const float* weight;
    const float* bias;  // or null
};

// Panels, one after another. The last is filled out with rows of zeros.
struct Matrix {
    const uint8_t* bytes;  // null: there is no such matrix
    size_t panel_bytes;
    int rows, columns;
    Encoding encoding;
    int shift;             // as in EncodingKernels
    const int32_t* order;  // the input that each column meets; null: its own
};

struct Linear {
    Matrix weight, gate;
    bool gate_apart;                // the gate's columns are in another order, so it has inputs of its own
    const float *bias, *gate_bias;  // or null
    Activation activation;
    float scale;
    float soft_cap;  // 0: none
    bool accumulate;
};

// Which sums a task takes. With `gate_apart` it is run twice: for the gate's, which wait in its scratch memory, and then
// for the weight's. That doubles the arithmetic, but quantisers order by the inputs, so the two rarely differ.
enum class Pass { both, gate, weight };

struct MatmulTask {
    const Linear* linear;
    const uint8_t* inputs;  // all `input_rows` rows, as `prepare` left them
    int input_rows, first_row, rows;
    int streams;                    // as `streams_for` says, or 2 for one row
    int first_panel, panel_stride;  // far apart, so that consecutive tasks continue each stream
    float* out;                     // row 0
    size_t out_stride;
    uint8_t* scratch;
    Pass pass = Pass::both;
};

// What the rows that are to be packed consist of.
enum class SourceKind { float32, bfloat16, float16, code_blocks, gguf_blocks, mxfp4_pairs };

// A block of one row whose codes are already chosen: the form of quant/codes.py, which every importer yields. Each
// block repeats the factors that it shares with others, and an encoding ignores the fields that it has no use for.
struct CodeBlock {
    uint8_t codes[kBlock];
    float factor, minimum_factor;
    uint8_t scales[2];  // of each half of the block
    int8_t minimums[2];
    uint8_t zero;
    uint8_t unused[3];
};

struct PackTask {
    const uint8_t* source;  // up to kLanes rows, one after another
    SourceKind source_kind;
    int rows, columns;
    const float* importance;  // of each column; null: all alike
    uint8_t* panel;
    float* scratch;  // 2 x kLanes x the padded columns
    int shift;       // as in EncodingKernels
};

using Packer = void (*)(const PackTask&);
struct NeuronKernels;  // sparse_kernels.h

// All that is known of one encoding.
struct EncodingKernels {
    const char* name;                  // as in ir/encodings.py
    size_t header_bytes, block_bytes;  // of a panel. A block's include its share of the span's factors
    size_t shared_bytes;               // come before each run of blocks that share float32 factors,
    int shift;                         // and a run is 1 << shift blocks
    int column_multiple;               // a row has a multiple of this many columns,
    size_t gguf_bytes;                 // which take this much in a GGUF file
    size_t chunk_bytes;                // a prepared row of activations takes this much
    int chunk_columns;                 // for each run of this many columns
    bool suits_amx;                    // its matmul uses AMX, in the set that has it

    Packer from_floats, from_codes, from_gguf, from_pairs;  // null where it cannot be made from such rows
    void (*decode_row)(const Matrix&, int row, float* values);
    void (*prepare)(const float* values, int columns, int row, int rows, uint8_t* inputs);
    void (*warm_up)(const MatmulTask&);  // starts to fetch the task's first weights
    void (*multiply)(const MatmulTask&);
    void (*multiply_with_amx)(const MatmulTask&);  // the same, or what takes its place in the set `amx`
    const NeuronKernels* neurons;  // null if the sparse ops lack it
};

// In a page, a KV head has its keys as (head_size, kPageSize), then its values as (kPageSize, padded head size).
// Latent attention has one KV head, whose `head_size` is the latent's and whose `key_norm` is too.
struct Attention {
    int heads, kv_heads, head_size;
    int frequencies;  // of the rotation
    int window;       // 0 is none, as for the next two
    float soft_cap, clip, scale;
    float growth_rate;  // of the queries; 0 is none
    int growth_period;
    GateKind gate;
    // The runs of KV heads after a row's queries. With 1, the keys' heads are the values' too. With 0, another layer
    // has stored them.
    int kv_parts;
    float value_epsilon;  // of their norm, which has no weights; 0 is none
    const float* slopes;  // or null
    const float* sinks;   // or null
    Norm query_norm, key_norm;
    int query_size;   // in latent attention, of a head of `SequenceView::queries`. Otherwise 0
    bool neighbours;  // there, the rotation pairs elements 2i and 2i + 1
    bool coded_latents;  // and they are stored in 8 bits
    size_t cache_offset, head_bytes;  // of this layer in a page; of each KV head
};

// Some of a sequence's new tokens, one after another. The rows start at the first of them.
struct SequenceView {
    const Attention* attention;
    const float *qkv, *angles;  // a row of angles is the cosines, then the sines
    float* out;
    size_t qkv_stride, angles_stride, out_stride;
    int first_position;
    const int32_t* pages;
    uint8_t* cache;
    size_t page_bytes;
    // Latent attention's. Its `qkv` has the queries' unrotated parts, in the latent's space.
    const float *queries, *latents;
    size_t queries_stride, latents_stride;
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

// What the instruction LDTILECFG reads. A thread has one, which other libraries may have set.
struct alignas(64) AmxShapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

struct RecurrentKernels;  // recurrent_kernels.h

struct Kernels {
    const EncodingKernels* encodings;
    int encoding_count;
    int (*streams_for)(int rows);  // the panels that a task reads side by side, half of them the gate's if there is one
    AttentionKernels attention[3], latent[3];  // by CacheType
    const RecurrentKernels* recurrent;
    ScoreKernels scores;
    // Writes zeros up to the next multiple of kBlock. `out` may be `values`.
    void (*normalize)(const float* values, int count, const Norm&, float* out);
    void (*write_row)(const float* values, int count, float scale, bool accumulate, float* out);
    void (*modulate)(const float* values, const float* first, const float* second, int count, float scale, float* out);
    uint32_t (*read_memory)(const uint8_t* bytes, size_t count, int streams, int prefetch_distance);
    // Turns a panel of bfloat16, which it overwrites, into a `lossless` one and its exceptions.
    void (*compress_panel)(uint8_t* plain, int columns, uint8_t* panel, uint32_t* exceptions);
    // Null unless the matmuls use AMX, and so change their thread's shapes.
    void (*get_amx_shapes)(AmxShapes&);
    void (*set_amx_shapes)(const AmxShapes&);
};

}  // namespace unstall
