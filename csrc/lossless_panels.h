// The plain data of the `lossless` encoding, which kernels/lossless.h describes. A matrix is its panels, which all have
// one size, and then each panel's list of exceptions.
#pragma once

#include "kernels.h"

namespace unstall {

struct LosslessHeader {
    uint8_t bases[2 * kLanes];  // each row's, twice
    uint64_t exceptions_at;     // in bytes from the panel's start
    uint32_t exception_count;
    uint8_t unused[20];
};

// A weight's place among its panel's high bytes, times 256, plus that byte. A list is in ascending order.
using Exception = uint32_t;
constexpr int kMostLosslessColumns = (1 << 24) / kLanes;

}  // namespace unstall
