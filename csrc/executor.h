// Replays a program: one call runs a whole step, from page copies to sampling.
#pragma once

#include <memory>

#include "attention_tasks.h"
#include "sampler.h"

namespace unstall {

// Used by one thread at a time. Several executors may share a machine.
class Executor {
public:
    Executor(std::shared_ptr<Machine>, const Description&);
    Executor(const Executor&) = delete;

    // The token of each draw. Throws std::invalid_argument before it changes anything.
    std::vector<int32_t> run(const StepArrays& arrays) { return run(arrays, 0, program_.ops.size() + 1); }
    // Ops `first` to `stop` only, so that the caller can exchange buffers between runs.
    // Sampling counts as one more op, after the last.
    std::vector<int32_t> run(const StepArrays&, size_t first, size_t stop);

    // Starts or stops timing. Returns the seconds since the last call: for each op, then for sampling.
    std::vector<double> time_ops(bool on);

    // Starts or stops recording. Returns, for each op that prepares inputs, the sum of each input's squares since the
    // last call. A mixture has a row for each expert: its visits, its inputs' sums, and then its hidden rows' sums.
    std::vector<std::vector<double>> record_inputs(bool on);

    const Program& program() const { return program_; }
    size_t cache_bytes() const { return program_.cache_bytes; }

private:
    // Up to here each thread prepares a matmul's inputs for itself, which is quicker than a phase to share them.
    static constexpr int kPrivateRows = 2;

    // The most rows in a task of a matmul by head.
    static constexpr int kHeadRows = kRowBlock / 2;

    struct Workspace {
        os::Memory scratch, sparse_scratch, row, gathered, inputs, by_head;
        Sampler sampler;
        os::Memory batch{};  // the prepared rows of one expert
    };

    void store_history();
    void copy_pages(Team&, size_t pool);
    void replay(Team&, size_t first, size_t stop);
    void run_op(Team&, const Op&);
    size_t prepared_bytes(const Linear&) const;  // of one row of its inputs
    void prepare_row(Team&, const Linear&, const float* source, const Norm&, int row, int rows, uint8_t* inputs) const;
    void run_task(MatmulTask) const;
    void multiply(Team&, const Op&, const Buffer& out, int rows);
    void reserve_for_mixtures();
    void route(Team&, const Op&, int rows);
    void mix(Team&, const Op&, int rows);
    template <class Fill>
    void multiply_batches(Team&, const Linear& first, const Buffer& out, const Fill&);
    void multiply_by_head(Team&, const Op&, int rows);
    size_t by_head_bytes(const Op&) const;
    void sparse_up(Team&, const Op&, int rows);
    void sparse_down(Team&, const Op&, int rows);
    static size_t segment_sums_bytes(const Op&);
    void attend(Team&, const Op&);
    void convolve(Team&, const Op&);
    void recur(Team&, const Op&, int rows);
    void add_squares(Team&, const Op&, int rows);
    static size_t squares_per_expert(const Op&);
    void add_expert_squares(Team&, const Op&, const Buffer& hidden);
    void write_angles(const Op&, int row) const;
    SequenceView view(const Op&, const TokenRun&) const;
    SlotView slots_of(const Op&, int sequence) const;

    const std::shared_ptr<Machine> machine_;
    const Kernels& kernels_;
    const Program program_;
    os::Memory inputs_, partials_, segment_sums_, rates_;
    os::Memory router_logits_, hidden_, results_;  // the last two have a row for each visit
    Visits visits_;
    std::vector<Workspace> workspaces_;  // one for each thread
    std::vector<AttentionTasks> attention_;
    std::vector<std::atomic<int>> finished_segments_;
    Step step_;
    std::vector<int32_t> drawn_;
    std::vector<double> seconds_;               // empty unless timing
    std::vector<std::vector<double>> squares_;  // for each op; empty unless recording
};

}  // namespace unstall
