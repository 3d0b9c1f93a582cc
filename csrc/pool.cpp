#include "pool.h"

#include <chrono>
#include <condition_variable>
#include <memory>
#include <thread>
#include <vector>

#include "os.h"

namespace unstall {

void Backoff::wait() {
    if (spins_ < 400) ++spins_, os::relax();
    else std::this_thread::yield();
}

// A share's counter holds the phase, then the first and the last task still free. The owner takes from the front and
// others from the back, which leaves the owner's run unbroken.
int Team::claim(int owner, int tasks) {
    std::atomic<uint64_t>& share = shares_[owner].value;
    for (uint64_t seen = share.load(std::memory_order_relaxed);;) {
        const uint64_t phase = seen >> 2 * kTaskBits;
        if (phase > phase_) return -1;
        uint64_t front = phase == phase_ ? seen >> kTaskBits & kMaxTasks : uint64_t(first_task(owner, tasks));
        uint64_t back = phase == phase_ ? seen & kMaxTasks : uint64_t(first_task(owner + 1, tasks));
        if (front == back) return -1;
        const uint64_t task = owner == index ? front++ : --back;
        if (share.compare_exchange_weak(seen, phase_ << 2 * kTaskBits | front << kTaskBits | back,
                                        std::memory_order_relaxed))
            return int(task);
    }
}

struct Pool::Crew {
    // Long enough to span the Python between two steps, as waking a thread takes longer than that does.
    static constexpr std::chrono::microseconds kAwake{1000};

    const long process = os::process_id();
    const int size;
    std::vector<Team::Counter> shares;
    Team::Counter done;
    alignas(128) std::atomic<uint64_t> open_job{0};  // the number of the job that may be joined; 0 for none
    std::atomic<int> inside{0}, sleepers{0};
    std::atomic<bool> stopping{false}, resting{false};
    const std::function<void(Team&)>* job = nullptr;
    uint64_t jobs = 0;
    std::mutex turn, bed;
    std::condition_variable alarm;
    std::vector<std::thread> threads;

    explicit Crew(int size) : size(size), shares(size_t(size)) {
        try {
            for (int index = 1; index < size; ++index) threads.emplace_back([this, index] { work(index); });
        } catch (...) {
            stop();
            throw;
        }
    }

    ~Crew() { stop(); }

    void stop() {
        stopping = true;
        wake();
        for (std::thread& thread : threads) thread.join();
    }

    void wake() {
        {
            std::lock_guard lock(bed);
        }
        alarm.notify_all();
    }

    // The next job's number, or 0 to stop.
    uint64_t await_job(uint64_t last) {
        uint64_t number = 0;
        const auto called = [&] { return (number = open_job) > last || stopping; };
        Backoff backoff;
        for (auto bedtime = std::chrono::steady_clock::now() + kAwake; !called(); backoff.wait()) {
            if (!resting && std::chrono::steady_clock::now() < bedtime) continue;
            std::unique_lock lock(bed);
            ++sleepers;
            if (!called()) alarm.wait(lock);
            --sleepers;
            bedtime = std::chrono::steady_clock::now() + kAwake;
        }
        return stopping ? 0 : number;
    }

    void work(int index) {
        const os::FloatMode mode;
        for (uint64_t number = 0; (number = await_job(number)) != 0; --inside) {
            ++inside;
            if (open_job != number) continue;
            Team team(index, size, shares.data(), done);
            (*job)(team);
        }
    }

    void run(const std::function<void(Team&)>& next) {
        const std::lock_guard lock(turn);
        const os::FloatMode mode;
        for (Team::Counter& share : shares) share.value.store(0, std::memory_order_relaxed);
        done.value.store(0, std::memory_order_relaxed);
        resting = false;
        job = &next;
        open_job = ++jobs;
        if (sleepers) wake();
        Team team(0, size, shares.data(), done);
        next(team);
        open_job = 0;
        for (Backoff backoff; inside;) backoff.wait();
    }
};

Pool::Pool(int threads) : size_(threads), crew_(new Crew(threads)) {}

// A forked child has none of the threads, and their locks may be held for ever, so it abandons the crew untouched.
Pool::~Pool() {
    if (crew_.load()->process == os::process_id()) delete crew_.load();
}

Pool::Crew& Pool::crew() {
    Crew* current = crew_;
    if (current->process == os::process_id()) return *current;
    auto fresh = std::make_unique<Crew>(size_);
    return crew_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void Pool::run(const std::function<void(Team&)>& job) { crew().run(job); }

void Pool::rest() { crew().resting = true; }

void Pool::rouse() {
    Crew& current = crew();
    current.resting = false;
    if (current.sleepers) current.wake();
}

}  // namespace unstall
