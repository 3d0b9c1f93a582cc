// The threads that run a step.
//
// Every thread walks the whole job, which is a series of phases, each a number of tasks. A phase ends when its tasks
// are done, not when all threads have arrived: the others take the share of a thread that is asleep, descheduled or on
// a slow core. Only the job's end waits for every thread that joined it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

#include "shares.h"

namespace unstall {

// Spins briefly, then gives way, in case the thread that it waits for needs this core.
class Backoff {
public:
    void wait();
    bool is_brief() const { return spins_ < kSpins; }

private:
    static constexpr int kSpins = 400;
    int spins_ = 0;
};

// One thread's view of a job.
class Team {
public:
    struct alignas(128) Counter {
        std::atomic<uint64_t> value{0};
    };
    static constexpr int kTaskBits = 22, kMaxTasks = (1 << kTaskBits) - 1, kMaxPhases = (1 << (64 - 2 * kTaskBits)) - 1;

    Team(int index, bool leads, const Shares& shares, Counter* claims, Counter& done)
        : index(index), size(shares.size), leads(leads), shares(shares), claims_(claims), done_(done) {}

    int first_task(int thread, int tasks) const { return shares.first_task(thread, tasks); }

    // One phase: runs body(0) to body(tasks - 1) among the threads, and returns once all are done. Outside `body` a
    // thread may be any number of phases behind, so there it may read only what is constant for the job.
    template <class Body>
    void each(int tasks, const Body& body) {
        begin(tasks);
        Backoff backoff;
        for (int turn = 0; done_.value.load(std::memory_order_acquire) < target_;) {
            if (turn == turns() || (turn == size && backoff.is_brief())) {
                backoff.wait();
                continue;
            }
            uint64_t finished = 0;
            for (int task; (task = claim(turn)) >= 0; ++finished) body(task);
            if (finished) done_.value.fetch_add(finished, std::memory_order_acq_rel);
            ++turn;
        }
    }

    // The same for tasks that all cost the same, whose count therefore measures the thread's speed.
    template <class Body>
    void each_alike(int tasks, const Body& body) {
        each(tasks, body);
        count_phase();
    }

    // The parts of a phase. In each of its first `size` turns a thread empties one share, but for the tasks that their
    // owner would finish sooner. If such an owner had not arrived, it waits briefly and goes round again.
    void begin(int tasks);
    int turns() const { return awaits_owner_ ? 2 * size : size; }
    int claim(int turn);  // a task, or -1
    void count_phase();

    int64_t counted() const { return counted_; }

    const int index, size;
    const bool leads;  // it is the thread that called, which alone is sure to be there
    const Shares& shares;

private:
    Counter* claims_;
    Counter& done_;
    uint64_t phase_ = 0, target_ = 0;
    int tasks_ = 0, claimed_ = 0;  // in this phase
    bool awaits_owner_ = false;
    int64_t counted_ = 0;
};

// A NUMA node, and how many of the threads are kept on its CPUs.
struct Node {
    int threads;
    std::vector<int> cpus;
};

class Pool {
public:
    // With no nodes, the system places the threads.
    explicit Pool(int threads, std::vector<Node> nodes = {});
    Pool(const Pool&) = delete;
    ~Pool();

    int size() const { return size_; }

    // Runs `job` on the calling thread and on whichever others get there in time. Callers take turns. `job` may throw
    // nothing.
    void run(const std::function<void(Team&)>& job);

    // Hints, from any thread: that other work needs the cores until the next job, and that a job is about to come.
    void rest();
    void rouse();

private:
    struct Crew;
    Crew& crew();

    const int size_;
    const std::vector<Node> nodes_;
    std::atomic<Crew*> crew_;
};

}  // namespace unstall
