// bfloat16 in 12 bits, exactly. A weight's low byte is kept whole. Its high byte is its sign and the top seven bits of
// its exponent, and in one row nearly all of those seven lie in a window of eight values. So four bits are kept: the
// sign, and the distance from the window's base. The few other weights are exceptions, which a list gives.
//
// Eight columns are three vectors: the nibbles of all, then the low bytes of the first four and of the last four.
//
// A tile has no branch for exceptions. It adds each nibble to a base of the weight's own, from an array in L1 with
// a chunk's. An exception's nibble is zero, and `open` writes its whole high byte there. So a tile meets the very
// values of a bfloat16 panel, in the same order.
#pragma once

struct Lossless : FormatDefaults {
    using Chunk = Bfloat16::Chunk;
    using Unpacked = Bfloat16::Unpacked;
    static constexpr int kHeaderBytes = sizeof(LosslessHeader);
    static constexpr int kOctetBytes = 3 * kVectorBytes, kOctets = kBlock / 8;
    static constexpr int kBlockBytes = kOctets * kOctetBytes;
    static constexpr int kTilePanels = Bfloat16::kTilePanels;
    static constexpr uint32_t kChunkWeights = Chunk::kColumns * kLanes;
    static constexpr int kWindow = 8;

    // A stream's state between its chunks.
    struct alignas(kCacheLine) Opened {
        uint8_t bases[kChunkWeights];
        uint8_t usual[kVectorBytes];        // those of four columns with no exception
        const uint8_t *first, *next, *end;  // of the exceptions; `bases` has those from `first` to `next`
    };
    static constexpr int kOpenBytes = sizeof(Opened);

    // The first four columns' nibbles lie where they belong, in bits 7 and 2 to 0. The rest lie between, sign first.
    INLINE static I high_part(I nibbles, int quad) {
        static constexpr uint8_t kSpread[16] = {0, 1, 2, 3, 4, 5, 6, 7, 128, 129, 130, 131, 132, 133, 134, 135};
        return quad ? look_up_bytes(kSpread, nibbles >> 3 & 0x0F0F0F0F) : nibbles & 0x87878787;
    }

    INLINE static Slice open(const Slice& packed, int block, uint8_t* room) {
        Opened& opened = *(Opened*)room;
        if (block == 0) {
            const auto header = read<LosslessHeader>(packed.header);
            UNROLL
            for (int i = 0; i < kVectorBytes; i += 8) memcpy(opened.usual + i, header.bases + i / 16 * 8, 8);
            const I usual = load_int(opened.usual);
            UNROLL
            for (uint32_t i = 0; i < kChunkWeights; i += kVectorBytes) store_int(opened.bases + i, usual);
            opened.first = opened.next = packed.header + header.exceptions_at;
            opened.end = opened.first + header.exception_count * sizeof(Exception);
            prefetch(opened.end, 0);  // the next panel's
            prefetch(opened.end, kCacheLine);
        }
        const uint8_t *at = opened.first, *next = opened.next, *end = opened.end;
        for (; at < next; at += sizeof(Exception)) {
            const uint32_t place = read<Exception>(at) >> 8;
            opened.bases[place % kChunkWeights] = opened.usual[place % kVectorBytes];
        }
        opened.first = at;
        const uint32_t stop = uint32_t(block) * kBlock * kLanes + kChunkWeights;
        for (; at < end && read<Exception>(at) >> 8 < stop; at += sizeof(Exception))
            opened.bases[(read<Exception>(at) >> 8) % kChunkWeights] = uint8_t(read<Exception>(at));
        opened.next = at;
        return {opened.bases, packed.blocks};
    }

    // Four columns, as two vectors of a bfloat16 panel.
    INLINE static void decode(const uint8_t* bases, const uint8_t* octet, int quad, I (&pairs)[2]) {
        const I high = high_part(load_int(octet), quad) + load_int(bases + quad * kVectorBytes);
        const I low = load_int(octet + (1 + quad) * kVectorBytes);
        pairs[0] = join_bytes(low, high, 0);
        pairs[1] = join_bytes(low, high, 1);
    }

    INLINE static F column(I pair, int k) { return as_float(k ? pair & 0xFFFF0000 : pair << 16); }

    INLINE static void unpack(const uint8_t* bases, const uint8_t* block, uint8_t* out) {
        UNROLL
        for (int quad = 0; quad < 2 * kOctets; ++quad) {
            I pairs[2];
            decode(bases + quad / 2 * 2 * kVectorBytes, block + quad / 2 * kOctetBytes, quad % 2, pairs);
            UNROLL
            for (int half = 0; half < 2; ++half, out += Unpacked::kPairBytes) {
#ifdef UNSTALL_BF16
                store_int(out, pairs[half]);
#else
                Float32Pairs::put(out, column(pairs[half], 0), column(pairs[half], 1));
#endif
            }
        }
    }

    // Adds columns `first` and `first + 1` of G panels, as bfloat16's tile does.
    template <int G, int R>
    INLINE static void add_pair(const I (&pairs)[G][2], int half, const Chunk* inputs, ptrdiff_t first, F (*sum)[R]) {
#ifdef UNSTALL_BF16
        UNROLL
        for (int r = 0; r < R; ++r) {
            const I x = splat_int(read<uint32_t>(inputs[r].values + first));
            UNROLL
            for (int p = 0; p < G; ++p) sum[p][r] = dot_bfloat16(sum[p][r], pairs[p][half], x);
        }
#else
        UNROLL
        for (int k = 0; k < 2; ++k) {
            F weights[G];
            UNROLL
            for (int p = 0; p < G; ++p) weights[p] = column(pairs[p][half], k);
            UNROLL
            for (int r = 0; r < R; ++r) {
                const F x = splat(inputs[r].values[first + k]);
                UNROLL
                for (int p = 0; p < G; ++p) sum[p][r] = fma(weights[p], x, sum[p][r]);
            }
        }
#endif
    }

    // With AVX-512, lines that have come as far as L2 are asked for again, so that decoding never waits for one.
    template <int P>
    INLINE static void fetch_ahead(const uint8_t* octet, int quad) {
        if (quad == 0) return prefetch_ahead<kOctetBytes, P>(octet);
        UNROLL
        for (int line = 0; kWidth == 16 && line < kOctetBytes; line += kCacheLine) prefetch(octet, 1024 + size_t(line));
    }

    // The slices must be of consecutive streams, as one pointer finds all their bases.
    template <int P, int R, bool kStream>
    NOINLINE static void tile(const Slice* slices, int blocks, const Chunk* inputs, float* sums) {
        constexpr int G = kParts == 1 ? P : 1;  // the panels that there are registers to decode together
        F sum[P][R];
        UNROLL
        for (int p = 0; p < P; ++p) UNROLL
        for (int r = 0; r < R; ++r) sum[p][r] = load(sums + p * kPanelSums + r * kLanes);
        for (ptrdiff_t octet = 0; octet < blocks * kOctets; ++octet) {
            UNROLL
            for (int quad = 0; quad < 2; ++quad) {
                UNROLL
                for (int first = 0; first < P; first += G) {
                    I pairs[G][2];
                    UNROLL
                    for (int p = first; p < first + G; ++p) {
                        const uint8_t* packed = reread(slices[p].blocks + octet * kOctetBytes);
                        if (kStream) fetch_ahead<P>(packed, quad);
                        const uint8_t* bases = slices[0].header + p * kOpenBytes + octet * 2 * kVectorBytes;
                        decode(bases, packed, quad, pairs[p - first]);
                    }
                    add_pair(pairs, 0, inputs, 8 * octet + 4 * quad, sum + first);
                    add_pair(pairs, 1, inputs, 8 * octet + 4 * quad + 2, sum + first);
                    forget_memory();
                }
            }
        }
        UNROLL
        for (int p = 0; p < P; ++p) UNROLL
        for (int r = 0; r < R; ++r) store(sums + p * kPanelSums + r * kLanes, sum[p][r]);
    }
};

template <>
INLINE Slice blocks_after<Lossless>(const Slice& start, ptrdiff_t b, int) {
    return {start.header + b * kBlock * kLanes, start.blocks + b * Lossless::kBlockBytes};
}

template <>
void decode_row<Lossless>(const Matrix& matrix, int row, float* values) {
    const uint8_t* panel = matrix.bytes + size_t(row / kLanes) * matrix.panel_bytes;
    Lossless::Opened opened;
    Slice chunk{};
    for (int block = 0; block < divide_up(matrix.columns, kBlock); ++block) {
        const int within = block % (Lossless::Chunk::kColumns / kBlock);
        if (within == 0) chunk = Lossless::open(slice_of<Lossless>(panel, block), block, (uint8_t*)&opened);
        const Slice packed = blocks_after<Lossless>(chunk, within, 0);
        uint8_t unpacked[Lossless::Unpacked::kBlockBytes];
        Lossless::unpack(packed.header, packed.blocks, unpacked);
        for (int k = 0; k < kBlock; ++k) {
            const float value = lane(Lossless::Unpacked::value(nullptr, unpacked, k), row % kLanes);
            values[block * kBlock + k] = block * kBlock + k < matrix.columns ? value : 0;
        }
    }
}

// A row's window ends at its largest weight, unless that is so far above the rest that they would fall out of it.
void choose_windows(const uint8_t* plain, int columns, LosslessHeader& header) {
    F largest = zero();
    I total = splat_int(0);
    for (int pair = 0; pair < divide_up(columns, 2); ++pair) {
        const I both = load_int(plain + size_t(pair) * kVectorBytes), even = both >> 8 & 0x7F, odd = both >> 24 & 0x7F;
        largest = max(max(to_float(even), to_float(odd)), largest);
        total = total + even + odd;
    }
    for (int row = 0; row < kLanes; ++row) {
        const int above_mean = int(lane(to_float(total), row) / float(columns) + 3.5f);
        const int top = least(int(lane(largest, row)), above_mean);
        header.bases[2 * row] = header.bases[2 * row + 1] = uint8_t(most(top + 1 - Lossless::kWindow, 0));
    }
}

// Lists the weights of four columns that are outside their windows, and leaves the base in their high bytes. The
// columns that fill out a block need no listing: they only ever meet inputs of zero.
NOINLINE void take_exceptions(uint8_t* pairs, int first, int columns, LosslessHeader& header, Exception* exceptions) {
    for (int place = 0; place < kVectorBytes; ++place) {
        const int row = place / 16 * 4 + place % 8 / 2, k = place % 16 / 8 * 2 + place % 2;
        uint8_t& high = pairs[k / 2 * kVectorBytes + 4 * row + k % 2 * 2 + 1];
        const uint8_t base = header.bases[2 * row];
        if (unsigned((high & 0x7F) - base) < Lossless::kWindow) continue;
        if (first + k < columns) exceptions[header.exception_count++] = Exception(first * kLanes + place) << 8 | high;
        high = base;
    }
}

void compress_panel(uint8_t* plain, int columns, uint8_t* panel, Exception* exceptions) {
    LosslessHeader header{};
    choose_windows(plain, columns, header);
    // Adding this to a word's seven bits gives 256 more than their distance from the base, so no word borrows.
    uint16_t offsets[2 * kLanes];
    for (int i = 0; i < 2 * kLanes; ++i) offsets[i] = uint16_t(256 - header.bases[i]);
    const I offset = load_int(offsets);
    const auto distances = [&](const uint8_t* pair) {
        return ((load_int(pair) >> 8 & 0x007F007F) + offset) ^ splat_int(0x01000100);
    };
    const auto high_part = [&](const uint8_t* pair) { return distances(pair) | (load_int(pair) >> 8 & 0x00800080); };
    uint8_t* octet = panel + Lossless::kHeaderBytes;
    for (int first = 0; first < round_up(columns, kBlock); first += 8, octet += Lossless::kOctetBytes) {
        I high[2];
        UNROLL
        for (int quad = 0; quad < 2; ++quad, plain += 2 * kVectorBytes) {
            const uint8_t* second = plain + kVectorBytes;
            if (at_least(to_float((distances(plain) | distances(second)) & 0x01F801F8), splat(1)))
                take_exceptions(plain, first + 4 * quad, columns, header, exceptions);
            high[quad] = narrow_words(high_part(plain), high_part(second));
            store_int(octet + (1 + quad) * kVectorBytes,
                      narrow_words(load_int(plain) & 0x00FF00FF, load_int(second) & 0x00FF00FF));
        }
        store_int(octet, high[0] | (high[1] & 0x07070707) << 3 | (high[1] >> 1 & 0x40404040));
    }
    memcpy(panel, &header, sizeof header);
}
