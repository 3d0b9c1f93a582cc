// How a block's integer codes are stored.
//
// A quad is a vector with four consecutive columns' codes in the bytes of each lane: what one dot product takes.
#pragma once

constexpr int kQuads = kBlock / 4;
constexpr uint32_t kEachByte = 0x01010101;

template <int kBits>
struct Codes;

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
