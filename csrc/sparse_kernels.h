// The sparse ops' part of the boundary that kernels.h describes.
#pragma once

#include "kernels.h"

namespace unstall {

constexpr int kMaxStepRows = 512;
constexpr int kUpPairs = 1 << 16;    // the most rows times neurons in a task of the up matmul
constexpr int kDownRows = 128;       // the most in a task of the down matmul
constexpr int kBand = 512;           // the down matmul's columns are shared out in these
constexpr int kNeuronSegment = 512;  // neurons in one partial sum. Fixed, so that sharing them out changes no bit
constexpr size_t kSparseScratch = 656 << 10;

// A row for each neuron, one after another.
struct NeuronMatrix {
    const uint8_t* bytes;
    size_t row_bytes;
    int rows, columns;
    Encoding encoding;
};

struct Sparse {
    NeuronMatrix weight;
    const float* bias;  // or null
    float threshold;
    bool thresholded, relu, accumulate;
};

struct UpTask {
    const Sparse* op;
    const uint8_t* inputs;  // row 0, as `prepare` left it
    size_t input_bytes;
    const float* selector;  // row 0, as for the next
    float* out;
    size_t stride;  // of both
    int rows, first_neuron, neurons;
    uint8_t* scratch;
};

struct DownTask {
    const Sparse* op;
    const float* source;  // the task's first row, as for `out`
    size_t source_stride;
    float* out;
    size_t out_stride;
    int rows, first_column, stop_column;  // the columns are whole bands, and may pass the matrix's last
    uint8_t* scratch;
};

struct NeuronKernels {
    size_t (*row_bytes)(int columns);
    size_t (*input_bytes)(int columns);                                              // of a prepared row
    void (*split_panel)(const uint8_t* panel, int rows, int columns, uint8_t* out);  // null for floats: rows are plain
    void (*prepare)(const float* values, int columns, uint8_t* inputs);
    void (*up)(const UpTask&);
    // The down matmul in two stages, for few rows: a sum for each segment of the neurons, then one band's total.
    void (*sum_segment)(const DownTask&, int segment, float* sums, size_t row_stride);
    void (*add_segments)(const DownTask&, int row, const float* sums, size_t segment_stride);
    void (*down)(const DownTask&);  // one band, with the same bits
};

}  // namespace unstall
