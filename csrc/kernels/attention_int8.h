// Attention over an 8-bit KV cache. Turning codes into floats would take longer than reading them, so queries and
// weights are rounded to 16 bits and the products are summed as integers, exactly.
//
// A lane holds a quad: four elements of one key, or one element of four tokens' values. So after its scales, a head's
// page has keys as (padded size / 4, kPageSize, 4), then values as (kPageSize / 4, padded size, 4).
#pragma once

// The most that a query's element or a weight becomes. kMaxHeadSize products with codes then fit in a sum.
constexpr int kLargestFactor = 127 * 256;
static_assert(int64_t(kLargestFactor) * 127 * kMaxHeadSize <= INT32_MAX && kSegment <= kMaxHeadSize);

constexpr int kCodeCentre = ByteDot::kSignedCodes ? 0 : 128;

// A quad meets its four factors in two products.
#if defined(UNSTALL_WORD_DOT) && !(defined(UNSTALL_AVX512) && defined(UNSTALL_BYTE_DOT))
// Of its even codes and of its odd ones, in one sweep over the codes.
constexpr int kSweeps = 1, kQuadSums = 1;
INLINE void store_factors(uint8_t* p, F x) { store_words(p, to_int(x)); }
constexpr int factors_at(int quad, int odd) { return 8 * quad + 4 * odd; }
INLINE raw::I add_quads(raw::I sum, raw::I codes, raw::I factors, int odd) {
    return raw::dot_words(sum, odd ? raw::high_bytes(codes) : raw::bit_and(codes, raw::splat_int(0xFF00FF)), factors);
}
#else
// With the factors' high bytes and with their low ones: in two sums where there are registers enough, or in two sweeps.
constexpr int kQuadSums = kParts == 1 ? 2 : 1, kSweeps = 2 / kQuadSums;
INLINE void store_factors(uint8_t* p, F x) {
    const F high = nearest(fma(x, splat(1.f / 256), splat(0.5f / 256)));  // which leaves -128 to 127
    store_bytes(p, to_int(high));
    store_bytes(p + kLanes, to_int(fma(high, splat(-256.f), x)));
}
constexpr int factors_at(int quad, int low) { return 4 * quad + kLanes * low; }
INLINE raw::I add_quads(raw::I sum, raw::I codes, raw::I factors, int) { return raw::dot_bytes(sum, codes, factors); }
#endif

// A query, or its weights for a segment, rounded.
struct Factors {
    uint8_t bytes[2 * kMaxHeadSize];
    float unit;
    uint32_t start;  // of a sum, which takes the codes' centre out of it

    // From whole vectors, `first` to `stop`, whose `largest_size` is given.
    INLINE void round(const float* values, int first, int stop, float largest) {
        const F inverse = splat(largest > 1e-30f ? kLargestFactor / largest : 0);
        F sum = zero();
        UNROLL_TWICE
        for (ptrdiff_t i = first; i < stop; i += kLanes) {
            const F x = nearest(load(values + i) * inverse);
            store_factors(bytes + 2 * i, x);
            sum = sum + x;
        }
        unit = largest / kLargestFactor;
        start = largest < kInfinity ? uint32_t(int(sum_lanes(sum))) * uint32_t(-kCodeCentre) : 0;
    }
};

// The bytes to fetch of each page: for a vector of factors times a vector of outputs, and for each pass over a vector
// of scores. They share a page out as a decode's time is shared.
constexpr int kProductPace = kQuadSums == 2 ? 24 : 20, kSoftmaxPace = kQuadSums == 2 ? 28 : 48;

// Rows of quads, and how far it is to their like in the page that is read next.
struct QuadRows {
    const uint8_t* first;
    ptrdiff_t next_page;
};

// out (Q x V vectors) = factors `first` to `stop` of each row of `left`, times codes. It takes the factors a whole
// vector at a time. Those from k on meet the four rows of quads at `codes_at(k)`.
template <int Q, int V, int kOutStride, class Codes>
NOINLINE void multiply_quads(const Factors* left, int first, int stop, Codes codes_at, ptrdiff_t stride, float* out,
                             Lookahead& ahead) {
    constexpr int W = V * kParts, kLong = most(Q, W), kShort = least(Q, W), kProducts = 2 / kSweeps;
    raw::I sums[Q][W][kQuadSums];
    UNROLL
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
        UNROLL
        for (int q = 0; q < Q; ++q) UNROLL
        for (int w = 0; w < W; ++w) {
            sums[q][w][0] = sweep ? raw::shift_left(sums[q][w][0], 8) : raw::splat_int(0);
            if (sweep == 0) sums[q][w][kQuadSums - 1] = raw::splat_int(left[q].start);
        }
        for (ptrdiff_t k = first; k < stop; k += kLanes) {
            const QuadRows rows = codes_at(size_t(k));
            const uint8_t *row = rows.first, *factors = left->bytes + 2 * k;
            UNROLL
            for (int step = 0; step < kLanes / 4 * kProducts; ++step) {
                const int product = sweep + step % kProducts, at = factors_at(step / kProducts, product);
                UNROLL
                for (int outer = 0; outer < kLong; ++outer) UNROLL
                for (int inner = 0; inner < kShort; ++inner) {
                    const int q = Q > W ? outer : inner, w = Q > W ? inner : outer;
                    const raw::I factor = raw::splat_int(read<uint32_t>(factors + q * sizeof(Factors) + at));
                    raw::I& sum = sums[q][w][product % kQuadSums];
                    sum = add_quads(sum, raw::load_int(row + 4 * w * kWidth), factor, product);
                    raw::pin(sum);
                }
                if (kParts == 1 && Q < kQueryTile && product == 0) {  // `ahead` brings them only to L2
                    UNROLL
                    for (int v = 0; v < V; ++v) prefetch(row, size_t(rows.next_page + v * kVectorBytes));
                }
                row = reread((step + 1) % kProducts ? row : row + stride);
            }
            ahead.advance(V * kProductPace / kSweeps);
        }
    }
    UNROLL
    for (int q = 0; q < Q; ++q) UNROLL
    for (int w = 0; w < W; ++w) {
        raw::I sum = sums[q][w][0];
        if (kQuadSums == 2) sum = raw::add(raw::shift_left(sum, 8), sums[q][w][kQuadSums - 1]);
        raw::store(out + q * kOutStride + w * kWidth, raw::multiply(raw::to_float(sum), raw::splat(left[q].unit)));
    }
}

// How many vectors a tile of this many queries takes at a time. Taking the codes apart needs registers too.
constexpr int quad_vectors(int queries) {
    if (kQuadSums == 2) return kAccumulators >= 8 * queries ? 4 : 2;
    return kAccumulators >= 4 * queries ? 4 : kAccumulators > 2 * queries ? 2 : 1;
}

// Returns their scale.
Half write_codes(float* head, int size, uint8_t* codes) {
    const Half scale = divide_by_scale(head, size);
    for (int i = 0; i < size; i += kLanes) store_finite((int8_t*)codes + i, load(head + i));
    for (int i = 0; i < round_up(size, kLanes); ++i) codes[i] ^= kCodeCentre;
    return scale;
}

void store_token_codes(const SequenceView& view, int token, int kv_head) {
    const int size = view.attention->head_size, padded = round_up(size, kLanes), position = view.first_position + token;
    const int slot = position % kPageSize;
    uint8_t *keys = keys_of<uint8_t>(view, position / kPageSize, kv_head), *values = keys + padded * kPageSize;
    float key[kHeadFloats], value[kHeadFloats];
    uint8_t codes[kMaxHeadSize];
    read_key_and_value(view, token, kv_head, key, value);
    hadamard(key, size);
    first_scales(keys)[slot] = write_codes(key, size, codes);
    for (int i = 0; i < padded; i += 4) memcpy(keys + i * kPageSize + 4 * slot, codes + i, 4);
    second_scales(keys)[slot] = write_codes(value, size, codes);
    for (int i = 0; i < padded; ++i) values[(slot / 4 * padded + i) * 4 + slot % 4] = codes[i];
}

// A task's scratch memory.
struct CodedQueries : Queries {
    Factors rounded[kQueryBlock], weights[kQueryTile];
    Lookahead ahead;

    void read(const SequenceView& view, QueryRange range) {
        Queries::read(view, range);
        const int size = view.attention->head_size;
        for (int q = 0; q < range.count; ++q) {
            hadamard(heads[q], size);
            rounded[q].round(heads[q], 0, size, largest_size(heads[q], size));
        }
    }

    // Every row's largest is found first, as each takes long to arrive.
    NOINLINE void round_weights(int count, int first, int stop) {
        float largest[kQueryTile];
        for (int i = 0; i < count; ++i) largest[i] = largest_size(scores[i] + first, stop - first);
        for (int i = 0; i < count; ++i) weights[i].round(scores[i], first, stop, largest[i]);
    }

    // Fills `partials` for queries q to q + Q. False if none of them sees this segment.
    template <int Q>
    bool attend_tile(const SequenceView& view, int kv_head, int q, int segment) {
        const Attention& attention = *view.attention;
        const int padded = round_up(attention.head_size, kLanes), base = segment * kSegment;
        const int first = most(oldest[q] - base, 0), stop = least(position[q + Q - 1] + 1 - base, kSegment);
        if (first >= stop) return false;
        const int first_page = first / kPageSize, last_page = (stop - 1) / kPageSize;
        const uint8_t* keys[kSegmentPages + 1];
        for (int page = first_page; page <= last_page; ++page)
            keys[page] = keys_of<uint8_t>(view, base / kPageSize + page, kv_head);

        constexpr int kKeyVectors = least(kPageSize / kLanes, quad_vectors(Q));
        for (int page = first_page; page <= last_page; ++page) {
            const uint8_t* next = page < last_page ? keys[page + 1] : keys[first_page] + kPageSize * padded;
            for (int key = 0; key < kPageSize && page * kPageSize + key < stop; key += kKeyVectors * kLanes) {
                const auto codes_at = [start = keys[page] + 4 * key, next_page = next - keys[page]](size_t element) {
                    return QuadRows{start + element * kPageSize, next_page};
                };
                multiply_quads<Q, kKeyVectors, kSegment>(rounded + q, 0, padded, codes_at, 4 * kPageSize,
                                                         scores[0] + page * kPageSize + key, ahead);
            }
        }
        const int from = first / kLanes * kLanes;
        float value_scales[kSegment];
        for (int key = from; key < stop; key += kLanes) {
            ahead.advance(kSoftmaxPace);
            const F scale = load(first_scales(keys[key / kPageSize]) + key % kPageSize);
            UNROLL
            for (int i = 0; i < Q; ++i) store(scores[i] + key, load(scores[i] + key) * scale);
            store(value_scales + key, load(second_scales(keys[key / kPageSize]) + key % kPageSize));
        }
        softmax(attention, q, Q, base, first, stop, scores, partials, [&](const float*, size_t key, F weight) {
            if (Q < kQueryTile) ahead.advance(kSoftmaxPace);  // a whole tile is too busy to wait for memory
            return if_less(zero(), weight, weight * load(value_scales + key), zero());  // an unseen key's may be NaN
        });
        round_weights(Q, from, stop);

        keys[last_page + 1] = keys[last_page];
        constexpr int kValueVectors = quad_vectors(Q);
        for (int i = 0; i < padded; i += kValueVectors * kLanes) {
            const auto codes_at = [&keys, padded, i](size_t key) {
                const uint8_t* const* page = keys + key / kPageSize;
                return QuadRows{page[0] + (kPageSize + key % kPageSize) * size_t(padded) + 4 * i, page[1] - page[0]};
            };
            with_count<kValueVectors>((padded - i) / kLanes, [&](auto vectors) {
                multiply_quads<Q, decltype(vectors)::value, kPartialFloats>(weights, from, stop, codes_at, 4 * padded,
                                                                            partials[0] + i, ahead);
            });
        }
        return true;
    }

    // Hands each query's result over one segment to `take`.
    template <class, class Take>
    void attend(const SequenceView& view, QueryRange range, int segment, const Take& take) {
        ahead.start(view, range.kv_head, segment, oldest[0], position[range.count - 1]);
        for (int q = 0; q < range.count; q += kQueryTile) {
            const int count = least(kQueryTile, range.count - q);
            bool seen = false;
            with_count<kQueryTile>(
                count, [&](auto tile) { seen = attend_tile<decltype(tile)::value>(view, range.kv_head, q, segment); });
            for (int i = 0; seen && i < count; ++i) take(q + i, partials[i]);
        }
        ahead.advance(ahead.bytes);
    }
};
static_assert(sizeof(CodedQueries) <= kKernelScratch);
