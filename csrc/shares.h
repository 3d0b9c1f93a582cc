// Which of a phase's tasks are whose, by each thread's node and speed. No result depends on any of this.
//
// Threads are numbered node by node. A node has a fixed run of the tasks, in proportion to its threads, as it holds that
// part of every matrix (backends/native/numa.py). Within the run, each thread's share follows its speed, which is
// measured by counting the tasks that it got through. So it needs no word from the system, and follows a thread that
// is moved to another core.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace unstall {

struct Run {
    int first, count;

    int stop() const { return first + count; }
};

// The panels of one task of a matmul, as in MatmulTask.
struct PanelGroup {
    int first_panel, panel_stride;
};

// Constant during a job.
class Shares {
public:
    static constexpr int kFullSpeed = 8;

    explicit Shares(const std::vector<int>& threads_on_each_node);

    // Where a thread's own share begins. Shares are runs, so that each thread reads memory in order.
    int first_task(int thread, int tasks) const { return even_ ? even_start(thread, tasks) : uneven_start(thread, tasks); }

    // Whose share a thread takes from in each of `size` turns: its own, its neighbours' on the node, then the rest.
    int owner_at(int thread, int turn) const;

    // Whether a thief would finish the last of `left` tasks before their owner, who may have one in hand.
    bool is_quicker(int thief, int owner, int left, bool busy) const;

    // The threads of the node that has this task.
    Run node_with(int task, int tasks) const;
    Run tasks_of(Run node, int tasks) const;

    // The groups of a matmul's panels that are on the same node as this one.
    Run groups_beside(int group, int groups) const {
        return nodes_.size() == 1 ? Run{0, groups} : tasks_of(node_with(group, groups), groups);
    }

    // A group's panels are far apart, but all on the node that has the group.
    PanelGroup panels_of(int group, int groups, int panels_in_group) const {
        const Run run = groups_beside(group, groups);
        return {run.first * panels_in_group + group - run.first, run.count};
    }

    // Takes the number of tasks, all of one cost, that each thread has finished in a job.
    void learn(const std::vector<int64_t>& finished);

    // From 1 to kFullSpeed, which is that of the fastest on its node.
    int speed(int thread) const { return seats_[size_t(thread)].speed; }

    const int size;

private:
    // Up to this many tasks on a node are dealt one by one. Rounding a proportion could give a slow thread the task that
    // everyone then waits for.
    static constexpr int kDealtTasks = 256;

    struct Seat {
        Run node;
        int speed = kFullSpeed;
        int speeds_before = 0, speeds_on_node = 0;
    };

    int even_start(int thread, int tasks) const { return int((int64_t(tasks) * thread + size - 1) / size); }
    int uneven_start(int thread, int tasks) const;
    void deal(Run node);

    bool even_ = true;
    std::vector<Run> nodes_;
    std::vector<Seat> seats_;
    std::vector<int> dealt_;   // for each number of tasks on a node, and each thread: those dealt to threads before it
    std::vector<float> paces_;  // running means of the counts, as fractions of the node's highest
};

}  // namespace unstall
