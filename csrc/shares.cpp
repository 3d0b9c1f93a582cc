#include "shares.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace unstall {
namespace {

constexpr float kLatestWeight = 0.25f;  // of one job in a running mean
constexpr float kAlike = 0.8f;          // equal cores differ by less, and keep equal shares
constexpr int kRemoteCost = 2;          // of a task whose weights lie on another node

}  // namespace

Shares::Shares(const std::vector<int>& threads_on_each_node)
    : size(std::accumulate(threads_on_each_node.begin(), threads_on_each_node.end(), 0)),
      dealt_(size_t((kDealtTasks + 1) * size)),
      paces_(size_t(size), 1.f) {
    for (const int threads : threads_on_each_node) {
        nodes_.push_back({int(seats_.size()), threads});
        seats_.insert(seats_.end(), size_t(threads), Seat{nodes_.back()});
        deal(nodes_.back());
    }
}

int Shares::uneven_start(int thread, int tasks) const {
    if (thread == size) return tasks;
    const Seat& seat = seats_[size_t(thread)];
    const Run run = tasks_of(seat.node, tasks);
    if (run.count <= kDealtTasks) return run.first + dealt_[size_t(run.count * size + thread)];
    return run.first + int(int64_t(run.count) * seat.speeds_before / seat.speeds_on_node);
}

int Shares::owner_at(int thread, int turn) const {
    const Run node = seats_[size_t(thread)].node;
    if (turn < node.count) return node.first + (thread - node.first + turn) % node.count;
    // Each thread begins at another place, or all would contend for one share.
    return (node.stop() + (thread + turn) % (size - node.count)) % size;
}

bool Shares::is_quicker(int thief, int owner, int left, bool busy) const {
    const Seat &ours = seats_[size_t(thief)], &theirs = seats_[size_t(owner)];
    const int cost = ours.node.first == theirs.node.first ? 1 : kRemoteCost;
    return (2 * left + busy) * ours.speed >= 2 * cost * theirs.speed;  // a task in hand is half done, on average
}

Run Shares::node_with(int task, int tasks) const {
    const auto has_it = [&](Run node) { return task < even_start(node.stop(), tasks); };
    return *std::find_if(nodes_.begin(), nodes_.end() - 1, has_it);
}

Run Shares::tasks_of(Run node, int tasks) const {
    if (node.count == size) return {0, tasks};
    const int first = even_start(node.first, tasks);
    return {first, even_start(node.stop(), tasks) - first};
}

void Shares::learn(const std::vector<int64_t>& finished) {
    for (const Run node : nodes_) {
        const int64_t most = *std::max_element(finished.begin() + node.first, finished.begin() + node.stop());
        for (size_t thread = size_t(node.first); thread < size_t(node.stop()); ++thread) {
            // One that missed the job may be on the fastest core of all.
            if (finished[thread]) paces_[thread] += kLatestWeight * (float(finished[thread]) / float(most) - paces_[thread]);
        }
        const float fastest = *std::max_element(paces_.begin() + node.first, paces_.begin() + node.stop());
        bool changed = false;
        for (size_t thread = size_t(node.first); thread < size_t(node.stop()); ++thread) {
            const float pace = paces_[thread] / fastest;
            const int speed = pace >= kAlike ? kFullSpeed : std::max(1, int(std::lround(pace * kFullSpeed)));
            if (speed != seats_[thread].speed) seats_[thread].speed = speed, changed = true;
        }
        if (!changed) continue;
        deal(node);
        even_ = std::all_of(seats_.begin(), seats_.end(), [](const Seat& seat) { return seat.speed == kFullSpeed; });
    }
}

// Each task goes to the thread that would finish it first.
void Shares::deal(Run node) {
    Seat* const seats = &seats_[size_t(node.first)];
    int speeds = 0;
    for (int i = 0; i < node.count; ++i) seats[i].speeds_before = speeds, speeds += seats[i].speed;
    for (int i = 0; i < node.count; ++i) seats[i].speeds_on_node = speeds;
    for (int tasks = 1; tasks <= kDealtTasks; ++tasks) {
        const int* before = &dealt_[size_t((tasks - 1) * size + node.first)];
        const auto with_one_more = [&](int i) { return (i + 1 < node.count ? before[i + 1] : tasks - 1) - before[i] + 1; };
        int best = 0;
        for (int i = 1; i < node.count; ++i) {
            if (with_one_more(i) * seats[best].speed < with_one_more(best) * seats[i].speed) best = i;
        }
        for (int i = 0; i < node.count; ++i) dealt_[size_t(tasks * size + node.first + i)] = before[i] + (i > best);
    }
}

}  // namespace unstall
