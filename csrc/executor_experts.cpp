// How the executor runs a mixture of experts.
//
// An expert is an ordinary matrix, and its batch of tokens the rows of an ordinary matmul. The number of a phase's tasks
// cannot depend on the routes, which a thread that is behind must not read. So the batches are laid end to end by their
// cost, and each task takes an equal stretch: a few panels of one expert in a decode, or several experts in a prompt.
// With several NUMA nodes, each does so for its own part of every expert, so that all are busy whichever are chosen.
#include <algorithm>
#include <cstring>

#include "executor.h"

namespace unstall {
namespace {

constexpr int kTasksPerThread = 64;
constexpr int kSummedColumns = 512;  // in a task that adds up a token's visits

size_t stride_for(int width) { return size_t(round_up(width, kBlock) + kLanes); }  // an odd number of cache lines

Buffer rows_in(const os::Memory& memory, int width) { return {memory.data<float>(), width, stride_for(width), false}; }

}  // namespace

void Executor::reserve_for_mixtures() {
    size_t logits = 0, hidden = 0, results = 0, batch = 0;
    for (const Op& op : program_.ops) {
        const int tokens = op.out->outputs ? program_.step_draws : program_.step_tokens;
        const auto bytes = [&](int each, int width) { return size_t(tokens * each) * stride_for(width) * sizeof(float); };
        if (op.kind == Op::route) logits = std::max(logits, bytes(1, op.router.experts));
        if (op.kind != Op::mix) continue;
        const Experts& experts = op.experts;
        visits_.reserve(experts, tokens);
        hidden = std::max(hidden, bytes(experts.chosen, experts.up.weight.rows));
        results = std::max(results, bytes(experts.chosen, op.out->width));
        batch = std::max({batch, prepared_bytes(experts.up), prepared_bytes(experts.down)});
    }
    router_logits_ = os::Memory(logits);
    hidden_ = os::Memory(hidden);
    results_ = os::Memory(results);
    for (Workspace& workspace : workspaces_) workspace.batch = os::Memory(batch * kRowBlock + kInputsOverrun);
}

void Executor::route(Team& team, const Op& op, int rows) {
    const Buffer logits = rows_in(router_logits_, op.router.experts);
    multiply(team, op, logits, rows);
    team.each(rows, [&](int row) {
        choose_experts(op.router, logits.row(row), op.out->row(row), workspaces_[size_t(team.index)].scratch.data());
    });
}

// `fill` puts a batch's prepared rows in the thread's own memory. A thread's tasks are neighbours, so that is rare.
template <class Fill>
void Executor::multiply_batches(Team& team, const Linear& first, const Buffer& out, const Fill& fill) {
    const EncodingKernels& format = kernels_.encodings[int(first.weight.encoding)];
    const Workspace& mine = workspaces_[size_t(team.index)];
    const Visits::Batch* filled = nullptr;
    team.each_alike(kTasksPerThread * team.size, [&](int index) {
        const std::vector<Visits::Batch>& batches = visits_.batches();
        if (batches.empty()) return;
        const Run node = team.shares.node_with(index, kTasksPerThread * team.size);
        const int64_t tasks = kTasksPerThread * node.count, task = index - kTasksPerThread * node.first;
        // Places are costs times `tasks`, which keeps them whole.
        const int64_t length = batches.back().start + batches.back().cost, begin = task * length, end = begin + length;
        const auto is_past = [&](const Visits::Batch& batch) { return (batch.start + batch.cost) * tasks <= begin; };
        auto batch = std::partition_point(batches.begin(), batches.end(), is_past);
        for (; batch != batches.end() && batch->start * tasks < end; ++batch) {
            const Linear linear = expert_of(first, batch->expert);
            const int streams = kernels_.streams_for(batch->rows);
            const int group_size = streams / (linear.gate.bytes ? 2 : 1);
            const Run part = team.shares.tasks_of(node, divide_up(divide_up(linear.weight.rows, kLanes), group_size));
            const int groups = part.count, first_panel = part.first * group_size;
            const auto group_at = [&](int64_t place) {
                return int(std::clamp<int64_t>((place - batch->start * tasks) * groups / (batch->cost * tasks), 0, groups));
            };
            for (int group = group_at(begin), stop = group_at(end); group < stop; ++group) {
                const MatmulTask piece{&linear, mine.batch.data(), batch->rows, 0, batch->rows, streams,
                                       first_panel + group, groups, out.row(batch->first), out.stride,
                                       mine.scratch.data()};
                if (filled != &*batch) {
                    format.warm_up(piece);
                    fill(*(filled = &*batch), linear, mine.batch.data());
                }
                run_task(piece);
            }
        }
    });
}

size_t Executor::squares_per_expert(const Op& op) { return size_t(1 + op.source->width + op.experts.up.weight.rows); }

// One task, so that the sums do not depend on the number of threads.
void Executor::add_expert_squares(Team& team, const Op& op, const Buffer& hidden) {
    const auto add = [](const Buffer& buffer, int row, double* sums) {
        const float* values = buffer.row(row);
        for (int i = 0; i < buffer.width; ++i) sums[i] += double(values[i]) * double(values[i]);
    };
    team.each(1, [&](int) {
        std::vector<double>& squares = squares_[size_t(&op - program_.ops.data())];
        for (const Visits::Batch& batch : visits_.batches()) {
            double* sums = squares.data() + size_t(batch.expert) * squares_per_expert(op);
            sums[0] += batch.rows;
            for (int visit = batch.first; visit < batch.first + batch.rows; ++visit) {
                add(*op.source, visits_.token_of(visit), sums + 1);
                add(hidden, visit, sums + 1 + op.source->width);
            }
        }
    });
}

void Executor::mix(Team& team, const Op& op, int rows) {
    const Experts& experts = op.experts;
    const Buffer hidden = rows_in(hidden_, experts.up.weight.rows), results = rows_in(results_, op.out->width);
    float* values = workspaces_[size_t(team.index)].row.data<float>();

    // A token is rounded once, and each of its experts gets a copy, unless each wants its columns in an order of its own.
    const bool permuted = experts.up.weight.order != nullptr;
    const size_t token_bytes = prepared_bytes(experts.up);
    const size_t chunk_bytes = kernels_.encodings[int(experts.up.weight.encoding)].chunk_bytes;
    team.each(permuted ? 1 : rows + 1, [&](int task) {
        if (task == 0) return visits_.sort(experts, op.routes->row(0), op.routes->stride, rows);
        uint8_t* token = inputs_.data() + size_t(task - 1) * token_bytes;
        prepare_row(team, experts.up, op.source->row(task - 1), Norm{}, 0, 1, token);
    });
    multiply_batches(team, experts.up, hidden, [&](const Visits::Batch& batch, const Linear& up, uint8_t* inputs) {
        for (int row = 0; row < batch.rows; ++row) {
            const int index = visits_.token_of(batch.first + row);
            if (permuted) {
                prepare_row(team, up, op.source->row(index), Norm{}, row, batch.rows, inputs);
                continue;
            }
            const uint8_t* token = inputs_.data() + size_t(index) * token_bytes;
            for (size_t at = 0; at < token_bytes; at += chunk_bytes)
                std::memcpy(inputs + at * size_t(batch.rows) + size_t(row) * chunk_bytes, token + at, chunk_bytes);
        }
    });
    if (!squares_.empty()) add_expert_squares(team, op, hidden);
    multiply_batches(team, experts.down, results, [&](const Visits::Batch& batch, const Linear& down, uint8_t* inputs) {
        for (int row = 0; row < batch.rows; ++row)
            prepare_row(team, down, hidden.row(batch.first + row), Norm{}, row, batch.rows, inputs);
    });

    const int strips = divide_up(op.out->width, kSummedColumns);
    team.each(rows * strips, [&](int task) {
        const int token = task / strips, first = task % strips * kSummedColumns;
        const int count = std::min(kSummedColumns, op.out->width - first);
        const float* weights = op.routes->row(token) + experts.chosen;
        std::fill_n(values, round_up(count, kLanes), 0.f);
        for (int choice = 0; choice < experts.chosen; ++choice) {
            const int visit = visits_.visit_of(token, choice);
            if (visit >= 0) kernels_.write_row(results.row(visit) + first, count, weights[choice], true, values);
        }
        kernels_.write_row(values, count, op.scale, op.accumulate, op.out->row(token) + first);
    });
}

}  // namespace unstall
