// How a block's integer codes are stored.
//
// A quad is a vector with four consecutive columns' codes in the bytes of each lane: what one dot product takes.
#pragma once

constexpr int kQuads = kBlock / 4;
constexpr uint32_t kEachByte = 0x01010101;  // times a byte, gives it in all four places

// A block's eight quads in kBits vectors. `quad` reads one, and `put` writes them all.
template <int kBits>
struct Codes;

// A vector holds four quads.
template <>
struct Codes<2> {
    static constexpr int kBytes = 2 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) {
        const I all = load_int(codes + q / 4 * kVectorBytes);
        return (q % 4 ? all >> q % 4 * 2 : all) & 3 * kEachByte;
    }
    static void put(uint8_t* codes, const I* quads) {
        for (int q = 0; q < kQuads; q += 4)
            store_int(codes + q / 4 * kVectorBytes, quads[q] | quads[q + 1] << 2 | quads[q + 2] << 4 | quads[q + 3] << 6);
    }
};

// Three vectors hold two quads each in their low six bits. Above those, the first two have the high bits of one more
// quad each, and the third has the lowest bit of both.
template <>
struct Codes<3> {
    static constexpr int kBytes = 3 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) {
        const auto bits = [&](int v, int shift, uint32_t mask) {
            const I all = load_int(reread(codes) + v * kVectorBytes);
            return (shift ? all >> shift : all) & mask * kEachByte;
        };
        return q < 6 ? bits(q / 2, q % 2 * 3, 7) : bits(q - 6, 5, 6) | bits(2, q, 1);
    }
    static void put(uint8_t* codes, const I* quads) {
        for (int v = 0; v < 3; ++v) {
            const I top = v < 2 ? (quads[6 + v] & 6 * kEachByte) << 5
                                : (quads[6] & kEachByte) << 6 | (quads[7] & kEachByte) << 7;
            store_int(codes + v * kVectorBytes, quads[2 * v] | quads[2 * v + 1] << 3 | top);
        }
    }
};

// A vector holds two quads.
template <>
struct Codes<4> {
    static constexpr int kBytes = 4 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) {
        if (q % 2 == 0) return load_int(codes + q / 2 * kVectorBytes) & 0x0F * kEachByte;
        return (load_int(reread(codes) + q / 2 * kVectorBytes) & 0xF0 * kEachByte) >> 4;
    }
    static void put(uint8_t* codes, const I* quads) {
        for (int q = 0; q < kQuads; q += 2) store_int(codes + q / 2 * kVectorBytes, quads[q] | quads[q + 1] << 4);
    }
};

// Five vectors hold a quad each in their low bits, and three more among their top bits.
template <>
struct Codes<5> {
    static constexpr int kBytes = 5 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) {
        if (q < 5) return load_int(codes + q * kVectorBytes) & 0x1F * kEachByte;
        const auto bits = [&](int v, uint32_t mask) {
            return load_int(reread(codes) + v * kVectorBytes) & mask * kEachByte;
        };
        return bits(q - 5, 0xE0) >> 5 | (q < 7 ? bits(q - 2, 0x60) >> 2 : bits(3, 0x80) >> 4 | bits(4, 0x80) >> 3);
    }
    static void put(uint8_t* codes, const I* quads) {
        for (int v = 0; v < 5; ++v) {
            const I top = v < 3 ? quads[5 + v] << 5 & 0xE0 * kEachByte
                                : (quads[2 + v] << 2 & 0x60 * kEachByte) | (quads[7] << (7 - v) & 0x80 * kEachByte);
            store_int(codes + v * kVectorBytes, quads[v] | top);
        }
    }
};

// Three vectors hold a quad each in their low bits, and a fourth among their top bits.
template <>
struct Codes<6> {
    static constexpr int kBytes = 6 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) {
        if (q % 4 < 3) return load_int(codes + (q - q / 4) * kVectorBytes) & 0x3F * kEachByte;
        const uint8_t* three = reread(codes) + q / 4 * 3 * kVectorBytes;
        I bits = (load_int(three) & 0xC0 * kEachByte) >> 6;
        UNROLL
        for (int i = 1; i < 3; ++i)
            bits = bits | (load_int(three + i * kVectorBytes) & 0xC0 * kEachByte) >> (6 - 2 * i);
        return bits;
    }
    static void put(uint8_t* codes, const I* quads) {
        for (int v = 0; v < 6; ++v) {
            store_int(codes + v * kVectorBytes,
                      quads[v + v / 3] | (quads[v / 3 * 4 + 3] << (6 - v % 3 * 2) & 0xC0 * kEachByte));
        }
    }
};

template <>
struct Codes<8> {
    static constexpr int kBytes = 8 * kVectorBytes;
    INLINE static I quad(const uint8_t* codes, int q) { return load_int(codes + q * kVectorBytes); }
    static void put(uint8_t* codes, const I* quads) {
        for (int q = 0; q < kQuads; ++q) store_int(codes + q * kVectorBytes, quads[q]);
    }
};

template <int kBits>
INLINE F code_at(const uint8_t* codes, int k) {
    return to_float(Codes<kBits>::quad(codes, k / 4) >> k % 4 * 8 & 255);
}

// The same record of each row that goes into a panel, read a field at a time with one row in each lane.
struct RowRecords {
    const uint8_t* rows[kLanes];

    // The four bytes at `offset` in each.
    NOINLINE I word(int offset) const {
        uint32_t words[kLanes];
        UNROLL
        for (int row = 0; row < kLanes; ++row) words[row] = read<uint32_t>(rows[row] + offset);
        return load_int(words);
    }

    void words(int offset, int count, I* out) const {
        for (int i = 0; i < count; ++i) out[i] = word(offset + 4 * i);
    }

    template <size_t kBytes>
    void copy(int offset, uint8_t* out) const {
        for (size_t row = 0; row < kLanes; ++row) memcpy(out + row * kBytes, rows[row] + offset, kBytes);
    }
};

// Where the records are CodeBlocks.
struct CodeBlocks : RowRecords {
    F factor() const { return as_float(word(offsetof(CodeBlock, factor))); }
    F minimum_factor() const { return as_float(word(offsetof(CodeBlock, minimum_factor))); }
    void copy_scales(int half, uint8_t* out) const { copy<1>(int(offsetof(CodeBlock, scales)) + half, out); }
    void copy_minimums(int half, uint8_t* out) const { copy<1>(int(offsetof(CodeBlock, minimums)) + half, out); }
    void copy_zeros(uint8_t* out) const { copy<1>(offsetof(CodeBlock, zero), out); }

    template <int kBits>
    void put_codes(uint8_t* out) const {
        I quads[kQuads];
        words(offsetof(CodeBlock, codes), kQuads, quads);
        Codes<kBits>::put(out, quads);
    }
};
