// MXFP4: codes that stand for 4-bit floats, under a power of two for each block. Both of its forms in files have a
// short cut to a panel, as in gguf.h.
#pragma once

// A sign bit, then 0, 0.5, 1, 1.5, 2, 3, 4 or 6. Doubled, they are whole numbers that a dot product of bytes can take.
struct DoubledE2m1 {
    static constexpr int kMiddle = 12;
    static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    INLINE static I of(I codes) { return look_up_bytes(kTable, codes); }
};

// Each block's factor, halved to suit the doubled codes, as a float's exponent field. 0 is zero, and 255 infinity.
struct HalvedExponent : GgufScales {
    static constexpr int kBytes = kLanes, kColumnMultiple = kBlock;
    INLINE static F scale(const uint8_t*, const uint8_t* block, int) {
        return as_float(load_unsigned_bytes(block) << 23);
    }
    static void put_factor(F factor, uint8_t* block) {
        const F field = to_float(as_int(factor * splat(0.5f)) >> 23 & 255);
        store_bytes(block, unsigned_byte(field));
    }
    static void put(const CodeBlocks& source, uint8_t*, uint8_t* block) { put_factor(source.factor(), block); }
};

struct Mxfp4 : Groups<4, HalvedExponent, ByteDot, DoubledE2m1::kMiddle, DoubledE2m1> {
    static constexpr int kCodeBytes = kBlock / 2, kGgufBytes = 1 + kCodeBytes;

    // The exponent, then 16 bytes whose low nibbles are the first 16 codes.
    static void repack(const RowRecords& file, uint8_t* out) {
        I words[kQuads / 2], quads[kQuads];
        file.words(1, kQuads / 2, words);
        for (int q = 0; q < kQuads; ++q) quads[q] = nibbles(words[q % 4], q / 4);
        put_block(file, quads, out);
    }

    // From safetensors' form. A row is all its codes, neighbours sharing a byte, and then all its exponents.
    static void repack_pairs(const PackTask& task) {
        static constexpr uint8_t kZeros[kCodeBytes] = {};  // for the rows that the last panel lacks
        const size_t blocks = size_t(task.columns / kBlock);
        for (size_t b = 0; b < blocks; ++b) {
            RowRecords codes, exponents;
            for (int row = 0; row < kLanes; ++row) {
                const bool present = row < task.rows;
                const size_t start = size_t(row) * blocks * kGgufBytes;
                codes.rows[row] = present ? task.source + start + b * kCodeBytes : kZeros;
                exponents.rows[row] = present ? task.source + start + blocks * kCodeBytes + b : kZeros;
            }
            I words[kQuads / 2], quads[kQuads];
            codes.words(0, kQuads / 2, words);
            for (int q = 0; q < kQuads; ++q) {
                const I four = words[q / 2] >> q % 2 * 16 & 0xFFFF, pairs = (four | four << 8) & 0x00FF00FF;
                quads[q] = (pairs | pairs << 4) & 0x0F * kEachByte;
            }
            put_block(exponents, quads, task.panel + b * kBlockBytes);
        }
    }

    // Each record starts with its exponent.
    static void put_block(const RowRecords& exponents, const I* quads, uint8_t* out) {
        exponents.copy<1>(0, out);
        put_factor(scale(nullptr, out, 0), out);
        Codes<4>::put(out + kBytes, quads);
    }
};
