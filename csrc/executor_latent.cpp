// The matmuls on either side of latent attention, in which each head has a matrix of its own.
#include <algorithm>

#include "executor.h"

namespace unstall {
namespace {

// A head's rows need not begin or end with a panel, so it is multiplied by all the panels that hold any of them.
int most_outputs(const Op& op) { return round_up(op.linear.weight.rows / op.heads, kLanes) + kLanes; }

size_t input_bytes(const Op& op, const Kernels& kernels, int rows) {
    const EncodingKernels& format = kernels.encodings[int(op.linear.weight.encoding)];
    const size_t chunks = size_t(divide_up(op.linear.weight.columns, format.chunk_columns));
    return round_up<size_t>(chunks * format.chunk_bytes * size_t(rows), 64) + kInputsOverrun;
}

}  // namespace

size_t Executor::by_head_bytes(const Op& op) const {
    return input_bytes(op, kernels_, kHeadRows) + size_t(kHeadRows * most_outputs(op)) * sizeof(float);
}

// A task is one head for a block of rows. No other reads its inputs, so it prepares them itself.
void Executor::multiply_by_head(Team& team, const Op& op, int rows) {
    const Matrix& whole = op.linear.weight;
    const EncodingKernels& format = kernels_.encodings[int(whole.encoding)];
    const Workspace& mine = workspaces_[size_t(team.index)];
    const int outputs = whole.rows / op.heads, head_width = op.source->width / op.heads;
    const int blocks = divide_up(rows, kHeadRows);
    const size_t stride = size_t(most_outputs(op));
    uint8_t* inputs = mine.by_head.data();
    float *sums = (float*)(inputs + input_bytes(op, kernels_, kHeadRows)), *values = mine.row.data<float>();
    team.each(op.heads * blocks, [&](int index) {
        const int head = index / blocks, first_row = index % blocks * kHeadRows;
        const int count = std::min(kHeadRows, rows - first_row), skipped = head * outputs % kLanes;
        Linear linear = op.linear;
        linear.weight.bytes += size_t(head * outputs / kLanes) * whole.panel_bytes;
        linear.weight.rows = skipped + outputs;
        const int streams = kernels_.streams_for(count);
        const int groups = divide_up(divide_up(linear.weight.rows, kLanes), streams);
        MatmulTask task{&linear, inputs, count, 0, count, streams, 0, groups, sums, stride, mine.scratch.data()};
        format.warm_up(task);
        for (int row = 0; row < count; ++row) {
            kernels_.normalize(op.source->row(first_row + row) + head * head_width, whole.columns, Norm{}, values);
            format.prepare(values, whole.columns, row, count, inputs);
        }
        for (; task.first_panel < groups; ++task.first_panel) format.multiply(task);
        for (int row = 0; row < count; ++row)
            std::copy_n(sums + size_t(row) * stride + skipped, outputs, op.out->row(first_row + row) + head * outputs);
    });
}

}  // namespace unstall
