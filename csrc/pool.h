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

namespace unstall {

// Spins briefly, then gives way, in case the thread that it waits for needs this core.
class Backoff {
public:
    void wait();

private:
    int spins_ = 0;
};

// One thread's view of a job.
class Team {
public:
    struct alignas(128) Counter {
        std::atomic<uint64_t> value{0};
    };
    static constexpr int kTaskBits = 22, kMaxTasks = (1 << kTaskBits) - 1, kMaxPhases = (1 << (64 - 2 * kTaskBits)) - 1;

    Team(int index, int size, Counter* shares, Counter& done)
        : index(index), size(size), shares_(shares), done_(done) {}

    // Where a thread's own share of the tasks begins. Shares are runs, so that each thread reads memory in order.
    int first_task(int thread, int tasks) const { return int((int64_t(tasks) * thread + size - 1) / size); }

    // One phase: runs body(0) to body(tasks - 1) among the threads, and returns once all are done. Outside `body` a
    // thread may be any number of phases behind, so there it may read only what is constant for the job.
    template <class Body>
    void each(int tasks, const Body& body) {
        ++phase_;
        target_ += uint64_t(tasks);
        Backoff backoff;
        for (int visited = 0; done_.value.load(std::memory_order_acquire) < target_;) {
            if (visited == size) {
                backoff.wait();
                continue;
            }
            const int owner = (index + visited++) % size;
            uint64_t finished = 0;
            for (int task; (task = claim(owner, tasks)) >= 0; ++finished) body(task);
            if (finished) done_.value.fetch_add(finished, std::memory_order_acq_rel);
        }
    }

    const int index, size;

private:
    int claim(int owner, int tasks);

    Counter* shares_;
    Counter& done_;
    uint64_t phase_ = 0, target_ = 0;
};

class Pool {
public:
    explicit Pool(int threads);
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
    std::atomic<Crew*> crew_;
};

}  // namespace unstall
