// All the kernels, compiled once for each instruction set. The build names the one symbol that this exports.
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
#include "rotated.h"
#include "attention.h"
#include "scores.h"
#include "neurons.h"
#include "sparse.h"

template <class Format>
constexpr MatrixKernels matrix_kernels(
    decltype(MatrixKernels::pack) pack, decltype(MatrixKernels::decode_row) decode = decode_row<Format>,
    decltype(MatrixKernels::prepare) prepare_row =
        prepare<typename Format::Chunk, Format::kInputRuns.count, Format::kInputRuns.centre>) {
    using Chunk = typename Format::Chunk;
    return {Format::kHeaderBytes,
            span_bytes<Format>() / (kSpan / kBlock),
            Format::kFileBytes,
            Format::kFileColumns,
            sizeof(Chunk),
            Chunk::kColumns,
            pack,
            decode,
            prepare_row,
            warm_up,
            multiply<Format>};
}

template <class T>
constexpr AttentionKernels attention_kernels() {
    return {store_token<T>, attend<T>, attend_segment<T>, merge_segments};
}

}  // namespace

extern const Kernels UNSTALL_TABLE;
const Kernels UNSTALL_TABLE = {
    {
        matrix_kernels<Float32>(pack_floats<Float32, Encoding::float32>),
        matrix_kernels<Bfloat16>(pack_floats<Bfloat16, Encoding::bfloat16>),
        matrix_kernels<Float16>(pack_floats<Float16, Encoding::float16>),
        matrix_kernels<Int8>(pack_int8),
        matrix_kernels<Int6>(pack_centred<Int6>),
        matrix_kernels<Int4>(pack_with_minimum<Int4>),
        matrix_kernels<Q8_0>(repack<Q8_0>),
        matrix_kernels<Q_0<4>>(repack<Q_0<4>>),
        matrix_kernels<Q_0<5>>(repack<Q_0<5>>),
        matrix_kernels<Q_K<4>>(repack<Q_K<4>>),
        matrix_kernels<Q_K<5>>(repack<Q_K<5>>),
        matrix_kernels<Q6_K>(repack<Q6_K>),
        matrix_kernels<RotatedInt8>(pack_rotated, decode_rotated_row, prepare_rotated),
    },
    streams_for,
    attention_kernels<float>(),
    attention_kernels<Half>(),
    {clean_scores, divide_scores, exponentiate, collect, weigh_above, draw},
    normalize,
    write_row,
    read_memory,
    neuron_kernels_for,
};

}  // namespace unstall
