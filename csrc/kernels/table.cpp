// All the kernels, compiled once for each instruction set. The build names the table that this exports. With
// UNSTALL_AMX there is a second, `kernels_amx`, which shares all but some matmuls with the first.
//
// Everything else is in an unnamed namespace, and nothing here may use the C++ library's templates or inline
// functions: the linker could hand this object's copy to code that runs on a processor without its instructions.
#include <math.h>
#include <string.h>
#ifdef _MSC_VER
#include <intrin.h>
#endif

#if defined(UNSTALL_AVX2) || defined(UNSTALL_AVX512)
#if defined(__GNUC__) && __GNUC__ == 12  // it mistakes the undefined vectors in its own header for our fault
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#elif defined(UNSTALL_NEON)
#include <arm_neon.h>
#endif

#include "../kernels.h"
#include "../lossless_panels.h"
#include "../recurrent_kernels.h"
#include "../sparse_kernels.h"

namespace unstall {
namespace {

// In order of dependence.
#include "../simd/vector.h"
#include "math.h"
#include "inputs.h"
#include "floats.h"
#include "codes.h"
#include "blocks.h"
#include "gguf.h"
#include "matmul.h"
#include "pack.h"
#include "lossless.h"
#include "rotated.h"
#include "mxfp4.h"
#include "tables.h"
#include "gguf_rare.h"
#include "float_scales.h"
#include "fp8.h"
#include "kv_codes.h"
#include "attention.h"
#include "attention_prompt.h"
#include "attention_int8.h"
#include "latent.h"
#include "recurrent.h"
#include "scores.h"
#include "neurons.h"
#include "sparse.h"
#ifdef UNSTALL_AMX
#include "../simd/amx.h"
#include "amx.h"
#endif

// A row of the table. The sizes and the matmul follow from the format.
template <class Format>
constexpr EncodingKernels encoding(const char* name, Packer from_floats, const NeuronKernels* neurons) {
    using Chunk = typename Format::Chunk;
    EncodingKernels row{};
    row.name = name;
    row.header_bytes = Format::kHeaderBytes;
    row.block_bytes = span_bytes<Format>() / (kSpan / kBlock);
    row.shared_bytes = Format::kSharedBytes;
    row.column_multiple = Format::kColumnMultiple;
    row.gguf_bytes = Format::kGgufBytes;
    row.chunk_bytes = sizeof(Chunk);
    row.chunk_columns = Chunk::kColumns;
    row.from_floats = from_floats;
    if constexpr (Format::kTakesCodes) row.from_codes = pack_codes<Format>;
    if constexpr (Format::kGgufBytes > 0) row.from_gguf = repack<Format>;
    if constexpr (Format::kRotated) {
        row.decode_row = decode_rotated_row;
        row.prepare = prepare_rotated;
    } else {
        row.decode_row = decode_row<Format>;
        row.prepare = prepare<Chunk, Format::kInputRuns.count, Format::kInputRuns.centre>;
    }
    row.warm_up = warm_up;
    row.multiply = row.multiply_with_amx = multiply<Format>;
#ifdef UNSTALL_AMX
    if constexpr (suits_amx<Format>()) row.multiply_with_amx = multiply_with_amx<Format>;
    row.suits_amx = suits_amx<Format>();
#endif
    row.neurons = neurons;
    return row;
}

constexpr EncodingKernels with_pairs(EncodingKernels row, Packer from_pairs) {
    row.from_pairs = from_pairs;
    return row;
}

// For a format with a float32 factor for each 32, 64 or 128 `columns`.
template <class Format>
constexpr EncodingKernels with_factors(const char* name, int columns) {
    EncodingKernels row = encoding<Format>(name, nullptr, nullptr);
    while (kBlock << row.shift < columns) ++row.shift;
    return row;
}

#define EACH_SPAN(Format, name)                                                    \
    with_factors<Format>(name "_g32", 32), with_factors<Format>(name "_g64", 64), \
        with_factors<Format>(name "_g128", 128)

// Every encoding, in any order: its format, its name, how floats become it, and the sparse ops' kernels for it.
constexpr EncodingKernels kEncodings[] = {
    encoding<Float32>("float32", pack_floats<Float32, SourceKind::float32>, &kFloatNeurons<Float32Pairs>),
    encoding<Bfloat16>("bfloat16", pack_floats<Bfloat16, SourceKind::bfloat16>, &kFloatNeurons<Bfloat16Pairs>),
    encoding<Float16>("float16", pack_floats<Float16, SourceKind::float16>, &kFloatNeurons<Float16Pairs>),
    encoding<Lossless>("lossless", nullptr, nullptr),
    encoding<Int8>("int8", pack_int8, nullptr),
    encoding<Int6>("int6", pack_centred<Int6>, nullptr),
    encoding<Int4>("int4", pack_with_minimum<Int4>, &kCodeNeurons<CodeRows<4, Int4Scales>, Int4>),
    encoding<Q8_0>("q8_0", nullptr, &kCodeNeurons<CodeRows<8, Q_0Scales<8>>, Q8_0>),
    encoding<Q_0<4>>("q4_0", nullptr, &kCodeNeurons<CodeRows<4, Q_0Scales<4>>, Q_0<4>>),
    encoding<Q_0<5>>("q5_0", nullptr, &kCodeNeurons<CodeRows<5, Q_0Scales<5>>, Q_0<5>>),
    encoding<Q_K<4>>("q4_k", nullptr, &kCodeNeurons<CodeRows<4, Q_KScales>, Q_K<4>>),
    encoding<Q_K<5>>("q5_k", nullptr, &kCodeNeurons<CodeRows<5, Q_KScales>, Q_K<5>>),
    encoding<Q6_K>("q6_k", nullptr, &kCodeNeurons<CodeRows<6, Q6_KScales>, Q6_K>),
    with_pairs(encoding<Mxfp4>("mxfp4", nullptr, nullptr), Mxfp4::repack_pairs),
    encoding<RotatedInt8>("rotated8", pack_rotated, &kCodeNeurons<RotatedRows, RotatedInt8>),
    encoding<Q_1<4>>("q4_1", nullptr, nullptr),
    encoding<Q_1<5>>("q5_1", nullptr, nullptr),
    encoding<Q2_K>("q2_k", nullptr, nullptr),
    encoding<Q3_K>("q3_k", nullptr, nullptr),
    encoding<Iq4Nl>("iq4_nl", nullptr, nullptr),
    encoding<Iq4Xs>("iq4_xs", nullptr, nullptr),
    encoding<Int8>("int8_rows", nullptr, nullptr),
    encoding<Nvfp4>("nvfp4", nullptr, nullptr),
    EACH_SPAN(Int4Groups, "int4"),
    EACH_SPAN(Uint4Groups, "uint4"),
    EACH_SPAN(Uint8Groups, "int8"),
    EACH_SPAN(Uint8Groups, "uint8"),
    EACH_SPAN(Nf4, "nf4"),
    EACH_SPAN(Fp8, "fp8"),
};

template <class T>
constexpr AttentionKernels attention_kernels() {
    return {store_token<T>, attend<T, PromptQueries>, attend_segment<T, PromptQueries>, merge_segments};
}

constexpr AttentionKernels kCodedAttention = {store_token_codes, attend<int8_t, CodedQueries>,
                                              attend_segment<int8_t, CodedQueries>, merge_segments};

template <class T>
constexpr AttentionKernels latent_kernels() {
    return {store_latent<T>, attend<T, LatentQueries>, attend_segment<T, LatentQueries>, merge_segments};
}

constexpr int kEncodingCount = int(sizeof kEncodings / sizeof kEncodings[0]);

constexpr Kernels kKernels = {
    kEncodings,
    kEncodingCount,
    streams_for,
    {attention_kernels<float>(), attention_kernels<Half>(), kCodedAttention},
    {latent_kernels<float>(), latent_kernels<Half>(), latent_kernels<int8_t>()},
    &kRecurrentKernels,
    {clean_scores, divide_scores, exponentiate, collect, weigh_above, draw},
    normalize,
    write_row,
    modulate,
    read_memory,
    compress_panel,
    nullptr,
    nullptr,
};

#ifdef UNSTALL_AMX
constexpr struct AmxEncodings {
    EncodingKernels rows[kEncodingCount] = {};
    constexpr AmxEncodings() {
        for (int i = 0; i < kEncodingCount; ++i) {
            rows[i] = kEncodings[i];
            rows[i].multiply = rows[i].multiply_with_amx;
        }
    }
} kAmxEncodings;

constexpr Kernels with_amx(Kernels kernels) {
    kernels.encodings = kAmxEncodings.rows;
    kernels.get_amx_shapes = get_amx_shapes;
    kernels.set_amx_shapes = set_amx_shapes;
    return kernels;
}
#endif

}  // namespace

extern const Kernels UNSTALL_TABLE;
const Kernels UNSTALL_TABLE = kKernels;

#ifdef UNSTALL_AMX
extern const Kernels kernels_amx;
const Kernels kernels_amx = with_amx(kKernels);
#endif

}  // namespace unstall
