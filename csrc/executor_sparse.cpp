// How the executor cuts the sparse ops into tasks. Which neurons are active is known only inside a task, so there are
// several tasks for each thread, and stealing evens out the rest.
#include <algorithm>

#include "executor.h"

namespace unstall {
namespace {

constexpr int kTasksPerThread = 8;
constexpr size_t kResidentBytes = 256 << 10;  // of weights that several tokens read in turn: half of a small L2

}  // namespace

size_t Executor::segment_sums_bytes(const Op& op) {
    const size_t segments = size_t(divide_up(op.source->width, kNeuronSegment));
    return kFewRows * segments * size_t(round_up(op.out->width, kBand)) * sizeof(float);
}

void Executor::sparse_up(Team& team, const Op& op, int rows) {
    const Workspace& mine = workspaces_[size_t(team.index)];
    const NeuronMatrix& weight = op.sparse.weight;
    const NeuronKernels& format = *kernels_.encodings[int(weight.encoding)].neurons;
    const size_t input_bytes = format.input_bytes(weight.columns);
    uint8_t* inputs = rows <= kPrivateRows ? mine.inputs.data() : inputs_.data();
    const auto prepare = [&](int row) {
        kernels_.normalize(op.source->row(row), weight.columns, op.norm, mine.row.data<float>());
        format.prepare(mine.row.data<float>(), weight.columns, inputs + size_t(row) * input_bytes);
    };

    int neurons = std::min(kUpPairs / rows, divide_up(weight.rows, kTasksPerThread * team.size));
    if (rows > 1) neurons = std::min(neurons, int(kResidentBytes / weight.row_bytes));
    neurons = std::max(kLanes, neurons / kLanes * kLanes);

    bool prepared = rows > kPrivateRows;
    if (prepared) team.each(rows, prepare);
    team.each(divide_up(weight.rows, neurons), [&](int task) {
        for (int row = 0; !prepared && row < rows; ++row) prepare(row);
        prepared = true;
        format.up({&op.sparse, inputs, input_bytes, op.selector->row(0), op.out->row(0), op.out->stride, rows,
                   task * neurons, std::min(neurons, weight.rows - task * neurons), mine.sparse_scratch.data()});
    });
}

void Executor::sparse_down(Team& team, const Op& op, int rows) {
    const NeuronMatrix& weight = op.sparse.weight;
    const NeuronKernels& format = *kernels_.encodings[int(weight.encoding)].neurons;
    const int bands = divide_up(weight.columns, kBand), segments = divide_up(weight.rows, kNeuronSegment);
    const auto task_for = [&](int first_row, int count, int first_band, int stop_band) {
        return DownTask{&op.sparse,
                        op.source->row(first_row),
                        op.source->stride,
                        op.out->row(first_row),
                        op.out->stride,
                        count,
                        first_band * kBand,
                        stop_band * kBand,
                        workspaces_[size_t(team.index)].sparse_scratch.data()};
    };

    if (rows > kFewRows) {
        // Each block of rows decodes the weights again, so there are more only if threads would otherwise be idle.
        int blocks = std::max(divide_up(rows, kDownRows), std::min(divide_up(team.size, bands), rows / kFewRows));
        const int block_rows = divide_up(rows, blocks);
        blocks = divide_up(rows, block_rows);
        return team.each(bands * blocks, [&](int task) {
            const int first_row = task % blocks * block_rows, band = task / blocks;
            format.down(task_for(first_row, std::min(block_rows, rows - first_row), band, band + 1));
        });
    }

    // Whole rows are read fastest, so they are cut only if the threads would otherwise lack tasks.
    const int cuts = std::min(bands, divide_up(kTasksPerThread * team.size, segments));
    const size_t segment_stride = size_t(bands) * kBand, row_stride = size_t(segments) * segment_stride;
    float* sums = segment_sums_.data<float>();
    team.each(segments * cuts, [&](int task) {
        const int segment = task / cuts, cut = task % cuts;
        format.sum_segment(task_for(0, rows, bands * cut / cuts, bands * (cut + 1) / cuts), segment,
                           sums + size_t(segment) * segment_stride, row_stride);
    });
    team.each(rows * bands, [&](int task) {
        const int row = task / bands, band = task % bands;
        format.add_segments(task_for(0, rows, band, band + 1), row, sums + size_t(row) * row_stride, segment_stride);
    });
}

}  // namespace unstall
