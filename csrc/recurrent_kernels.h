// The boundary between the executor and the inner loops of Convolve and Recur. ir/spec.py has their mathematics, and
// kernels.h's rules hold here too.
#pragma once

#include "kernels.h"

namespace unstall {

// The most taps, and the most channels in a convolution's task. Its last inputs must fit in its scratch memory, and
// with four taps they and the taps take half of L1.
constexpr int kMaxTaps = 16;
constexpr int kChannelRun = 512;

// A panel of a head's state has a vector for each element of a key, and must fit in a task's scratch memory.
constexpr int kMaxKeySize = 1024;

// Where one sequence finds and leaves one store's state. ir/step.py says what the slots' numbers mean.
struct SlotView {
    float* states;  // in slot 0
    size_t slot_floats;
    int read;
    const int32_t* writes;  // from its first new token on
};

// A buffer, from a sequence's first new token on.
struct Rows {
    float* first;
    size_t stride;
};

// In a slot, its state is (taps - 1, channels rounded up to whole vectors), oldest first.
struct Convolution {
    int channels, taps, source_column;
    const float* weights;  // (taps, channels)
    const float* bias;     // or null
    bool silu, gated;
};

struct ConvolveTask {
    const Convolution* convolution;
    Rows source, out;
    int tokens;
    int first_channel, channels;  // the first is a multiple of kLanes
    SlotView slots;
    float* scratch;
};

// In a slot, a head's matrix is cut into panels of kLanes columns, each of (key_size, kLanes). No column of the matrix
// depends on another, so a panel can go through all of a sequence's tokens by itself.
struct Recurrence {
    bool delta;  // gated DeltaNet, not Mamba-2
    bool tiled;
    int key_heads, value_heads, key_size, value_size;
    int q, k, v;     // their first columns in the source
    int z, b, a;     // in the projection
    int norm_width;  // the columns that are normalised together
    float epsilon;
    const float *decay_rates, *step_bias, *skip, *norm_weight;
};

// A token's rates are each head's decay, then how strongly each head takes the token in.
static constexpr int rate_floats(int heads) { return 2 * round_up(heads, kLanes); }

struct ScanTask {
    const Recurrence* recurrence;
    Rows source, rates, out;
    int tokens;
    int head, panel;
    SlotView slots;
    float* scratch;
};

struct RecurrentKernels {
    void (*convolve)(const ConvolveTask&);
    // Recur's three phases. The first and the last take one token's rows.
    void (*prepare)(const Recurrence&, float* source, const float* projection, float* rates);
    void (*scan)(const ScanTask&);
    void (*gate)(const Recurrence&, const float* projection, float* out);
};

}  // namespace unstall
