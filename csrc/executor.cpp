#include "executor.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

namespace unstall {
namespace {

constexpr int kRowsInTask = 4;

template <class Body>
void each_row(Team& team, int rows, const Body& body) {
    const int run = rows >= 4 * kRowsInTask * team.size ? kRowsInTask : 1;
    team.each(divide_up(rows, run), [&](int task) {
        for (int row = task * run; row < std::min(rows, (task + 1) * run); ++row) body(row);
    });
}

}  // namespace

Executor::Executor(std::shared_ptr<Machine> machine, const Description& description)
    : machine_(std::move(machine)),
      kernels_(machine_->kernels),
      program_(description),
      partials_(AttentionTasks::kPartialFloats * sizeof(float)),
      finished_segments_(size_t(AttentionTasks::kUnitsPerThread * machine_->pool.size())) {
    size_t input_bytes = 0, sums_bytes = 0, sparse_bytes = 0, rates_bytes = 0, head_bytes = 0;
    int width = 0;
    for (const Op& op : program_.ops) {
        width = std::max(width, op.prepares_inputs() ? op.source->width : op.out->width);
        switch (op.kind) {
            case Op::matmul:
            case Op::route:
                input_bytes = std::max(input_bytes, prepared_bytes(op.linear));
                width = std::max(width, op.source->width);
                break;
            case Op::mix:
                input_bytes = std::max(input_bytes, prepared_bytes(op.experts.up));
                width = std::max({width, op.source->width, op.experts.up.weight.rows});
                break;
            case Op::by_head: head_bytes = std::max(head_bytes, by_head_bytes(op)); break;
            case Op::sparse_up: {
                const NeuronKernels& format = *kernels_.encodings[int(op.sparse.weight.encoding)].neurons;
                input_bytes = std::max(input_bytes, format.input_bytes(op.source->width));
                sparse_bytes = kSparseScratch;
                break;
            }
            case Op::sparse_down:
                sums_bytes = std::max(sums_bytes, segment_sums_bytes(op));
                sparse_bytes = kSparseScratch;
                break;
            case Op::attend: {
                const auto suits = [&](const AttentionTasks& tasks) { return tasks.suits(op); };
                if (std::none_of(attention_.begin(), attention_.end(), suits)) attention_.emplace_back(op);
                break;
            }
            case Op::recur:
                rates_bytes = std::max(rates_bytes, size_t(rate_floats(op.recurrence.value_heads)) * sizeof(float));
                break;
            case Op::convolve:
            case Op::embed:
            case Op::normalize:
            case Op::modulate:
            case Op::angles:
            case Op::pick: break;  // each thread's own scratch is all that these need
        }
    }
    inputs_ = os::Memory(input_bytes * size_t(std::max(program_.step_tokens, program_.step_draws)) + kInputsOverrun);
    segment_sums_ = os::Memory(sums_bytes);
    rates_ = os::Memory(rates_bytes * size_t(program_.step_tokens));
    const size_t row_bytes = size_t(round_up(width, kBlock)) * sizeof(float);
    for (int thread = 0; thread < machine_->pool.size(); ++thread) {
        workspaces_.push_back({os::Memory(kKernelScratch), os::Memory(sparse_bytes),
                               os::Memory(row_bytes), os::Memory(row_bytes),
                               os::Memory(input_bytes * kPrivateRows), os::Memory(head_bytes),
                               Sampler(kernels_.scores, program_.vocabulary)});
    }
    reserve_for_mixtures();
}

size_t Executor::prepared_bytes(const Linear& linear) const {
    const EncodingKernels& format = kernels_.encodings[int(linear.weight.encoding)];
    const size_t chunks = size_t(divide_up(linear.weight.columns, format.chunk_columns));
    return chunks * format.chunk_bytes * (linear.gate_apart ? 2 : 1);
}

// With `gate_apart`, all rows' inputs for the gate follow all those for the weight.
void Executor::prepare_row(Team& team, const Linear& linear, const float* source, const Norm& norm, int row, int rows,
                           uint8_t* inputs) const {
    const EncodingKernels& format = kernels_.encodings[int(linear.weight.encoding)];
    const Workspace& mine = workspaces_[size_t(team.index)];
    const int columns = linear.weight.columns;
    float *values = mine.row.data<float>(), *gathered = mine.gathered.data<float>();
    if (norm.kind == NormKind::none && columns % kBlock == 0 && !linear.weight.order)
        return format.prepare(source, columns, row, rows, inputs);  // which works while other cores' lines arrive
    kernels_.normalize(source, columns, norm, values);
    if (!linear.weight.order) return format.prepare(values, columns, row, rows, inputs);
    const auto gather = [&](const int32_t* order, uint8_t* out) {
        for (int k = 0; k < columns; ++k) gathered[k] = values[order[k]];
        std::fill(gathered + columns, gathered + round_up(columns, kBlock), 0.f);
        format.prepare(gathered, columns, row, rows, out);
    };
    gather(linear.weight.order, inputs);
    if (linear.gate_apart) gather(linear.gate.order, inputs + size_t(rows) * prepared_bytes(linear) / 2);
}

void Executor::run_task(MatmulTask task) const {
    const EncodingKernels& format = kernels_.encodings[int(task.linear->weight.encoding)];
    if (task.linear->gate_apart) {
        MatmulTask of_gate = task;
        of_gate.inputs += size_t(task.input_rows) * prepared_bytes(*task.linear) / 2;
        of_gate.pass = Pass::gate;
        format.multiply(of_gate);
        task.pass = Pass::weight;
    }
    format.multiply(task);
}

std::vector<int32_t> Executor::run(const StepArrays& arrays, size_t first, size_t stop) {
    require(first <= stop && stop <= program_.ops.size() + 1, "its ops are not in the program");
    step_.read(arrays, program_);
    for (AttentionTasks& tasks : attention_) tasks.share_out(step_, machine_->pool.size());
    // A fork in mid-step leaves these as they were.
    for (std::atomic<int>& finished : finished_segments_) finished.store(0, std::memory_order_relaxed);
    drawn_.resize(program_.logits && stop > program_.ops.size() ? step_.draws.size() : 0);
    store_history();
    machine_->pool.run([&](Team& team) {
        // Some libraries set a thread's shapes once, and count on them to stay. With none set, this releases AMX.
        AmxShapes found;
        if (kernels_.get_amx_shapes) kernels_.get_amx_shapes(found);
        replay(team, first, stop);
        if (kernels_.set_amx_shapes) kernels_.set_amx_shapes(found);
    });
    return drawn_;
}

std::vector<double> Executor::time_ops(bool on) {
    return std::exchange(seconds_, std::vector<double>(on ? program_.ops.size() + 1 : 0));
}

std::vector<std::vector<double>> Executor::record_inputs(bool on) {
    std::vector<std::vector<double>> recorded;
    for (std::vector<double>& squares : std::exchange(squares_, {})) {
        if (!squares.empty()) recorded.push_back(std::move(squares));
    }
    for (size_t index = 0; on && index < program_.ops.size(); ++index) {
        const Op& op = program_.ops[index];
        if (op.kind == Op::mix) squares_.emplace_back(size_t(op.experts.count) * squares_per_expert(op));
        else squares_.emplace_back(size_t(op.prepares_inputs() ? op.source->width : 0));
    }
    return recorded;
}

// One task, so that the sums do not depend on the number of threads.
void Executor::add_squares(Team& team, const Op& op, int rows) {
    team.each(1, [&](int) {
        std::vector<double>& squares = squares_[size_t(&op - program_.ops.data())];
        float* values = workspaces_[size_t(team.index)].row.data<float>();
        for (int row = 0; row < rows; ++row) {
            kernels_.normalize(op.source->row(row), op.source->width, op.norm, values);
            for (size_t i = 0; i < squares.size(); ++i) squares[i] += double(values[i]) * double(values[i]);
        }
    });
}

void Executor::store_history() {
    int32_t* history = program_.history.data<int32_t>();
    for (const PageCopy& copy : step_.copies) {
        if (copy.pool != 0) continue;
        std::memmove(history + size_t(copy.target) * kPageSize, history + size_t(copy.source) * kPageSize,
                     kPageSize * sizeof(int32_t));
    }
    for (size_t row = 0; row < step_.tokens.size(); ++row)
        history[step_.history_slot(step_.sequence_of[row], step_.positions[row])] = step_.tokens[row];
}

// Each task takes the same strip of every page, which keeps the copies in order.
void Executor::copy_pages(Team& team, size_t index) {
    constexpr size_t kStrip = 64 << 10;
    const PagePool& pool = program_.pools[index];
    team.each(int(divide_up(pool.page_bytes, kStrip)), [&](int task) {
        const size_t offset = size_t(task) * kStrip, bytes = std::min(kStrip, pool.page_bytes - offset);
        const auto strip = [&](int32_t page) { return pool.memory.data() + size_t(page) * pool.page_bytes + offset; };
        for (const PageCopy& copy : step_.copies) {
            if (size_t(copy.pool) == index) std::memmove(strip(copy.target), strip(copy.source), bytes);
        }
    });
}

void Executor::replay(Team& team, size_t first, size_t stop) {
    for (size_t pool = 0; !step_.copies.empty() && pool < program_.pools.size(); ++pool) copy_pages(team, pool);

    using Clock = std::chrono::steady_clock;
    const bool timed = team.leads && !seconds_.empty();
    Clock::time_point last = timed ? Clock::now() : Clock::time_point();
    const auto lap = [&](size_t index) {
        const Clock::time_point start = std::exchange(last, Clock::now());
        seconds_[index] += std::chrono::duration<double>(last - start).count();
    };
    for (size_t index = first; index < std::min(stop, program_.ops.size()); ++index) {
        run_op(team, program_.ops[index]);
        if (timed) lap(index);
    }
    const int32_t* history = program_.history.data<int32_t>();
    team.each(int(drawn_.size()), [&](int index) {
        Sampler& sampler = workspaces_[size_t(team.index)].sampler;
        drawn_[size_t(index)] = sampler.draw(program_.logits->row(index), step_.draws[size_t(index)], step_, history);
    });
    if (timed) lap(program_.ops.size());
}

void Executor::run_op(Team& team, const Op& op) {
    const int rows = int(op.out->outputs ? step_.draws.size() : step_.tokens.size()), width = op.out->width;
    float* values = workspaces_[size_t(team.index)].row.data<float>();
    if (rows == 0) return;
    if (op.prepares_inputs() && !squares_.empty()) add_squares(team, op, rows);
    switch (op.kind) {
        case Op::matmul: return multiply(team, op, *op.out, rows);
        case Op::route: return route(team, op, rows);
        case Op::mix: return mix(team, op, rows);
        case Op::by_head: return multiply_by_head(team, op, rows);
        case Op::sparse_up: return sparse_up(team, op, rows);
        case Op::sparse_down: return sparse_down(team, op, rows);
        case Op::attend: return attend(team, op);
        case Op::convolve: return convolve(team, op);
        case Op::recur: return recur(team, op, rows);
        case Op::angles: return each_row(team, rows, [&](int row) { write_angles(op, row); });
        case Op::embed:
            return each_row(team, rows, [&](int row) {
                const Matrix& table = op.table;
                const int indices[] = {step_.tokens[size_t(row)], step_.positions[size_t(row)], row};
                kernels_.encodings[int(table.encoding)].decode_row(table, indices[op.index], values);
                kernels_.write_row(values, width, op.scale, op.accumulate, op.out->row(row));
            });
        case Op::normalize:
            return each_row(team, rows, [&](int row) {
                kernels_.normalize(op.source->row(row) + op.first_column, op.columns, op.norm, values);
                if (op.accumulate) kernels_.write_row(values, width, 1, true, op.out->row(row));
                else std::copy_n(values, op.columns, op.out->row(row) + op.first_column);
                if (op.scalar) kernels_.write_row(op.out->row(row), width, *op.scalar, false, op.out->row(row));
            });
        case Op::modulate:
            return each_row(team, rows, [&](int row) {
                kernels_.normalize(op.projected->row(row) + op.first_column, width, op.norm, values);
                kernels_.modulate(op.source->row(row), op.looked_up->row(row) + op.first_column, values, width,
                                  op.scale, op.out->row(row));
            });
        case Op::pick:
            return each_row(team, rows, [&](int row) {
                std::copy_n(op.source->row(step_.draws[size_t(row)].row), width, op.out->row(row));
            });
    }
}

void Executor::write_angles(const Op& op, int row) const {
    const int count = op.out->width / 2;
    float* out = op.out->row(row);
    for (int i = 0; i < count; ++i) {
        const double angle = double(float(step_.positions[size_t(row)]) * op.frequencies[i]);
        out[i] = float(std::cos(angle) * double(op.scale));
        out[count + i] = float(std::sin(angle) * double(op.scale));
    }
}

void Executor::multiply(Team& team, const Op& op, const Buffer& out, int rows) {
    const EncodingKernels& format = kernels_.encodings[int(op.linear.weight.encoding)];
    const Workspace& mine = workspaces_[size_t(team.index)];
    const int outputs = op.linear.weight.rows;
    uint8_t* inputs = rows <= kPrivateRows ? mine.inputs.data() : inputs_.data();
    const auto prepare = [&](int row) { prepare_row(team, op.linear, op.source->row(row), op.norm, row, rows, inputs); };

    // A narrow matrix is read in fewer streams, which makes more tasks, if the threads would otherwise lack them.
    const int streams = rows == 1 && outputs < 16 * kLanes * team.size ? 2 : kernels_.streams_for(rows);
    const int group_size = streams / (op.linear.gate.bytes ? 2 : 1);
    const int groups = divide_up(divide_up(outputs, kLanes), group_size);
    // Blocks of rows are a multiple of every tile's, and smaller if the threads would otherwise lack tasks.
    const bool amx = format.suits_amx && kernels_.set_amx_shapes && rows > kFewRows;
    const int tallest = amx ? kAmxRowBlock : kRowBlock, unit = amx ? kAmxRows : kFewRows;
    const int wanted_blocks =
        std::max(divide_up(rows, tallest), std::min(divide_up(4 * team.size, groups), rows / (2 * unit)));
    const int block_rows = round_up(divide_up(rows, wanted_blocks), unit), blocks = divide_up(rows, block_rows);
    const auto task_for = [&](int task) {
        int group = task / blocks, block = task % blocks;
        if (amx) {
            // It reads inputs faster than L3 gives them. So a node takes all its groups for one block of rows, which
            // stays in L2, and then reads their weights again for the next.
            const Run own = team.shares.groups_beside(group, groups);
            const int place = task - own.first * blocks;
            group = own.first + place % own.count;
            block = place / own.count;
        }
        const int first_row = block * block_rows;
        const PanelGroup panels = team.shares.panels_of(group, groups, group_size);
        return MatmulTask{&op.linear,
                           inputs,
                           rows,
                           first_row,
                           std::min(block_rows, rows - first_row),
                           streams,
                           panels.first_panel,
                           panels.panel_stride,
                           out.row(0) + op.first_column,
                           out.stride,
                           mine.scratch.data()};
    };

    // With few rows a task is so short that claiming it shows, so where there are plenty, they are claimed in runs.
    const int tasks = groups * blocks, run = rows <= kFewRows ? std::clamp(tasks / (12 * team.size), 1, 4) : 1;
    const int runs = divide_up(tasks, run);

    if (rows <= (amx ? kAmxRows : kFewRows))
        format.warm_up(task_for(std::min(team.first_task(team.index, runs) * run, tasks - 1)));
    if (rows > kPrivateRows) each_row(team, rows, prepare);
    bool prepared = rows > kPrivateRows;
    team.each_alike(runs, [&](int index) {
        for (int row = 0; !prepared && row < rows; ++row) prepare(row);
        prepared = true;
        for (int task = index * run; task < std::min(tasks, (index + 1) * run); ++task) run_task(task_for(task));
    });
}

SequenceView Executor::view(const Op& op, const TokenRun& run) const {
    const PagePool& pool = program_.pools[op.store->pool];
    return {&op.attention,
            op.source->row(run.row),
            op.rotation ? op.rotation->row(run.token) : nullptr,
            op.out->row(run.row),
            op.source->stride,
            op.rotation ? op.rotation->stride : 0,
            op.out->stride,
            step_.positions[size_t(run.token)],
            step_.pages(op.store->pool, run.sequence),
            pool.memory.data(),
            pool.page_bytes,
            op.queries ? op.queries->row(run.row) : nullptr,
            op.latents ? op.latents->row(run.row) : nullptr,
            op.queries ? op.queries->stride : 0,
            op.latents ? op.latents->stride : 0};
}

void Executor::attend(Team& team, const Op& op) {
    const AttentionKernels& kernels = (op.latents ? kernels_.latent : kernels_.attention)[int(op.store->type)];
    const AttentionTasks& shared =
        *std::find_if(attention_.begin(), attention_.end(), [&](const auto& tasks) { return tasks.suits(op); });
    uint8_t* scratch = workspaces_[size_t(team.index)].scratch.data();
    if (shared.stores_first) {
        // A head's keys for a page share cache lines, so one thread writes a run of them.
        const int rows = int(step_.tokens.size()), heads = op.attention.kv_heads;
        team.each(heads * divide_up(rows, kPageSize), [&](int task) {
            for (int row = task / heads * kPageSize, stop = std::min(rows, row + kPageSize); row < stop; ++row) {
                kernels.store(view(op, {step_.sequence_of[size_t(row)], row, row, 1}), 0, task % heads);
            }
        });
    }
    team.each(int(shared.tasks.size()), [&](int index) {
        const AttentionTask& task = shared.tasks[size_t(index)];
        const SequenceView sequence = view(op, task.run);
        if (task.stores) kernels.store(sequence, 0, task.queries.kv_head);
        if (task.segments == 1) return kernels.attend(sequence, task.queries, scratch);
        float* partials = partials_.data<float>() + task.partials_at;
        const size_t floats = size_t(task.queries.count * partial_floats(op.attention.head_size));
        kernels.attend_segment(sequence, task.queries, task.segment,
                               partials + size_t(task.segment - task.first_segment) * floats, scratch);
        std::atomic<int>& finished = finished_segments_[size_t(task.unit)];
        if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 < task.segments) return;
        finished.store(0, std::memory_order_relaxed);
        kernels.merge_segments(sequence, task.queries, task.segments, partials, scratch);
    });
}

}  // namespace unstall
