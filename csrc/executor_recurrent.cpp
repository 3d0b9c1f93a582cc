// How the executor cuts Convolve and Recur into tasks. A sequence's tokens must be taken in order, so the cuts run the
// other way, between channels and between panels, where no sum crosses them.
#include <algorithm>

#include "executor.h"

namespace unstall {
namespace {

constexpr int kTasksPerThread = 4;
constexpr int kFewestChannels = 4 * kLanes;
// Of a token over a panel. Claiming a task waits for the last one's stores to reach memory, so decodes take several.
constexpr int kPassesInTask = 16;

Rows rows_from(const Buffer& buffer, int row) { return {buffer.row(row), buffer.stride}; }

}  // namespace

SlotView Executor::slots_of(const Op& op, int sequence) const {
    return {reinterpret_cast<float*>(program_.states.data() + op.store->offset), program_.slot_bytes / sizeof(float),
            step_.reads[size_t(sequence)], step_.writes.data() + step_.starts[size_t(sequence)]};
}

void Executor::convolve(Team& team, const Op& op) {
    const int channels = op.convolution.channels, sequences = step_.sequences();
    const int even_share = round_up(divide_up(channels, kTasksPerThread * team.size), kLanes);
    const int run = std::clamp(even_share, kFewestChannels, kChannelRun), runs = divide_up(channels, run);
    team.each(sequences * runs, [&](int task) {
        const int sequence = task / runs, first = task % runs * run, row = step_.starts[size_t(sequence)];
        kernels_.recurrent->convolve({&op.convolution, rows_from(*op.source, row), rows_from(*op.out, row),
                                      step_.length(sequence), first, std::min(run, channels - first),
                                      slots_of(op, sequence), workspaces_[size_t(team.index)].scratch.data<float>()});
    });
}

void Executor::recur(Team& team, const Op& op, int rows) {
    const RecurrentKernels& kernels = *kernels_.recurrent;
    const Recurrence& rule = op.recurrence;
    const size_t rates_stride = size_t(rate_floats(rule.value_heads));
    const auto rates = [&](int row) { return rates_.data<float>() + size_t(row) * rates_stride; };
    team.each(rows, [&](int row) { kernels.prepare(rule, op.source->row(row), op.projection->row(row), rates(row)); });

    // Heads come first, so that each thread has its share of a long prompt that is batched with decodes.
    const int panels = divide_up(rule.value_size, kLanes), sequences = step_.sequences();
    const auto scan = [&](int index) {
        const int head = index / panels / sequences, sequence = index / panels % sequences;
        const int row = step_.starts[size_t(sequence)];
        kernels.scan({&rule, rows_from(*op.source, row), Rows{rates(row), rates_stride}, rows_from(*op.out, row),
                      step_.length(sequence), head, index % panels, slots_of(op, sequence),
                      workspaces_[size_t(team.index)].scratch.data<float>()});
    };
    const int count = rule.value_heads * sequences * panels;
    const int run = std::max(1, std::min(count / (kTasksPerThread * team.size), kPassesInTask * sequences / rows));
    team.each(divide_up(count, run), [&](int task) {
        for (int index = task * run; index < std::min(count, (task + 1) * run); ++index) scan(index);
    });

    team.each(rows, [&](int row) { kernels.gate(rule, op.projection->row(row), op.out->row(row)); });
}

}  // namespace unstall
