#include "pool.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <thread>
#include <vector>

#include "os.h"

namespace unstall {

void Backoff::wait() {
    if (is_brief()) ++spins_, os::relax();
    else std::this_thread::yield();
}

void Team::begin(int tasks) {
    ++phase_;
    target_ += uint64_t(tasks);
    tasks_ = tasks, claimed_ = 0, awaits_owner_ = false;
}

// A share's counter holds the phase, then the first and the last task still free. The owner takes from the front and
// others from the back, which leaves the owner's run unbroken.
int Team::claim(int turn) {
    const int owner = turn == 0 ? index : shares.owner_at(index, turn % size);
    std::atomic<uint64_t>& share = claims_[owner].value;
    for (uint64_t seen = share.load(std::memory_order_relaxed);;) {
        const uint64_t phase = seen >> 2 * kTaskBits;
        if (phase > phase_) return -1;
        int front = phase == phase_ ? int(seen >> kTaskBits & kMaxTasks) : first_task(owner, tasks_);
        int back = phase == phase_ ? int(seen & kMaxTasks) : first_task(owner + 1, tasks_);
        if (front == back) return -1;
        if (owner != index) {
            const bool arrived = front > first_task(owner, tasks_);
            if ((arrived || turn < size) && !shares.is_quicker(index, owner, back - front, arrived)) {
                awaits_owner_ |= !arrived;
                return -1;
            }
        }
        const int task = owner == index ? front++ : --back;
        const uint64_t next = phase_ << 2 * kTaskBits | uint64_t(front) << kTaskBits | uint64_t(back);
        if (share.compare_exchange_weak(seen, next, std::memory_order_relaxed)) return ++claimed_, task;
    }
}

// With few tasks, a thread finishes what it was given, whatever its speed.
void Team::count_phase() {
    constexpr int kLeastTasksPerThread = 8;
    if (tasks_ >= kLeastTasksPerThread * size) counted_ += claimed_;
}

namespace {

std::vector<int> threads_on_each(const std::vector<Node>& nodes, int size) {
    if (nodes.empty()) return {size};
    std::vector<int> counts;
    for (const Node& node : nodes) counts.push_back(node.threads);
    return counts;
}

}  // namespace

// The caller is one of the threads, but is not ours to bind to a node. So with nodes, every place has a thread of ours.
// The caller takes the first place on the node where it happens to be, and that place's thread sleeps meanwhile.
struct Pool::Crew {
    // Long enough to span the Python between two steps, as waking a thread takes longer than that does.
    static constexpr std::chrono::microseconds kAwake{1000};

    const long process = os::process_id();
    const std::vector<Node>& nodes;
    Shares shares;
    std::vector<Team::Counter> claims;
    std::vector<int64_t> counted;  // by each thread in this job
    Team::Counter done;
    alignas(128) std::atomic<uint64_t> open_job{0};  // the number of the job that may be joined; 0 for none
    std::atomic<bool> stopping{false}, resting{false};
    std::atomic<int> inside{0}, sleepers{0}, callers_place{0};
    const std::function<void(Team&)>* job = nullptr;
    uint64_t jobs = 0;
    std::mutex turn, bed;
    std::condition_variable alarm, vacancy;
    std::vector<std::thread> threads;

    Crew(int size, const std::vector<Node>& nodes)
        : nodes(nodes), shares(threads_on_each(nodes, size)), claims(size_t(size)), counted(size_t(size)) {
        try {
            for (int index = nodes.empty(); index < size; ++index) threads.emplace_back([this, index] { work(index); });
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
        vacancy.notify_all();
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

    void await_vacancy(int index) {
        std::unique_lock lock(bed);
        vacancy.wait(lock, [&] { return callers_place != index || stopping; });
    }

    void stay_on_node(int index) const {
        for (const Node& node : nodes) {
            if ((index -= node.threads) < 0) return os::keep_thread_on(node.cpus);
        }
    }

    int place_for_caller() const {
        const int cpu = nodes.empty() ? -1 : os::current_cpu();
        int place = 0;
        for (const Node& node : nodes) {
            if (std::find(node.cpus.begin(), node.cpus.end(), cpu) != node.cpus.end()) return place;
            place += node.threads;
        }
        return 0;
    }

    void take_part(int index, bool leads) {
        Team team(index, leads, shares, claims.data(), done);
        (*job)(team);
        counted[size_t(index)] = team.counted();
    }

    void work(int index) {
        stay_on_node(index);
        const os::FloatMode mode;
        for (uint64_t number = 0; (number = await_job(number)) != 0;) {
            ++inside;
            if (open_job == number && callers_place != index) take_part(index, false);
            --inside;
            if (callers_place == index) await_vacancy(index);
        }
    }

    void run(const std::function<void(Team&)>& next) {
        const std::lock_guard lock(turn);
        const os::FloatMode mode;
        for (Team::Counter& claim : claims) claim.value.store(0, std::memory_order_relaxed);
        done.value.store(0, std::memory_order_relaxed);
        resting = false;
        std::fill(counted.begin(), counted.end(), 0);
        const int place = place_for_caller();
        const bool moved = callers_place.exchange(place) != place;
        job = &next;
        open_job = ++jobs;
        if (sleepers || moved) wake();
        take_part(place, true);
        open_job = 0;
        for (Backoff backoff; inside;) backoff.wait();
        shares.learn(counted);
    }
};

Pool::Pool(int threads, std::vector<Node> nodes)
    : size_(threads), nodes_(std::move(nodes)), crew_(new Crew(threads, nodes_)) {}

// A forked child has none of the threads, and their locks may be held for ever, so it abandons the crew untouched.
Pool::~Pool() {
    if (crew_.load()->process == os::process_id()) delete crew_.load();
}

Pool::Crew& Pool::crew() {
    Crew* current = crew_;
    if (current->process == os::process_id()) return *current;
    auto fresh = std::make_unique<Crew>(size_, nodes_);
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
