// Four-bit codes that stand for values from a table, which need the whole range of a byte. mxfp4.h has a narrow one.
#pragma once

#ifdef UNSTALL_BYTE_DOT
using WideDot = ByteDot;
#else
// Two products of whole bytes fill a narrow sum, so each step is widened at once.
struct WideDot : ByteDot {
    using Chunk = PairChunk;
    static constexpr bool kNarrow = false;
    INLINE static I first(I codes, I inputs) { return pair_words(pair_bytes(codes, inputs), splat_int(0x10001)); }
    INLINE static void add(I& sum, I codes, I inputs) { add_widened_pairs(sum, codes, inputs); }
};
#endif

// `Values::kUnits` has what each code stands for, from -127 to 127. A dot product takes the nearest whole numbers.
template <class Values>
struct WideTable {
    static constexpr int kMiddle = ByteDot::kSignedCodes ? 0 : 127;
    struct Bytes {
        uint8_t of[16] = {};
        constexpr Bytes() {
            for (int code = 0; code < 16; ++code) of[code] = uint8_t(int(Values::kUnits[code] + 127.5f) - 127 + kMiddle);
        }
    };
    static constexpr Bytes kBytes{};
    INLINE static I of(I codes) { return look_up_bytes(kBytes.of, codes); }
};

template <class Values, class Scales>
struct TableGroups : Groups<4, Scales, WideDot, WideTable<Values>::kMiddle, WideTable<Values>> {
    INLINE static F value(const uint8_t* header, const uint8_t* block, int k) {
        float units[kLanes];
        store(units, code_at<4>(block + Scales::kBytes, k));
        for (float& each : units) each = Values::kUnits[int(each)];
        return load(units) * Scales::scale(header, block, 0);
    }
};
