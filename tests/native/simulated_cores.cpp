// Runs the pool's own sharing of tasks on simulated cores, whose clocks count ticks. test_shares.py is the other end.
//
// Each line of input is a command, and then a count and that many numbers:
//   nodes   the threads on each node. It starts afresh
//   costs   the ticks that each thread takes for a task; 0 for one that never comes
//   job     each phase's tasks. It prints the job's ticks, and then who ran each task
//   stolen  prints how many of the last job's tasks were taken from another's share
//   learn   takes in the last job's counts, and prints the speeds
//   panels  groups, and the panels in each. It prints each group's first panel and stride
#include <algorithm>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "pool.h"

using namespace unstall;

namespace {

constexpr long kPatience = 3;  // the ticks that a thread waits for an owner to arrive

int stolen = 0;

struct Core {
    Team team;
    long cost, clock;
    int turn;
};

// Returns when the last task ends.
long run_phase(std::vector<Core>& cores, int tasks, long now, std::vector<int>& runners) {
    std::vector<int> runner(size_t(tasks), -1);
    for (Core& core : cores) core.team.begin(tasks), core.clock = now, core.turn = 0;
    for (;;) {
        Core* next = nullptr;
        for (Core& core : cores) {
            const bool sooner = !next || std::pair(core.clock, core.turn) < std::pair(next->clock, next->turn);
            if (core.turn < core.team.turns() && sooner) next = &core;
        }
        if (!next) break;
        if (const int task = next->team.claim(next->turn); task >= 0) {
            if (runner.at(size_t(task)) >= 0) throw std::logic_error("a task ran twice");
            runner[size_t(task)] = next->team.index;
            stolen += next->turn > 0;
            now = std::max(now, next->clock += next->cost);
        } else if (++next->turn == next->team.size) {
            next->clock += kPatience;
        }
    }
    for (Core& core : cores) core.team.count_phase();
    runners.insert(runners.end(), runner.begin(), runner.end());
    return now;
}

std::vector<int64_t> run_job(const Shares& shares, const std::vector<int>& costs, const std::vector<int>& phases) {
    std::vector<Team::Counter> claims(costs.size());
    Team::Counter done;
    std::vector<Core> cores;
    for (int index = shares.size; index--;) {  // the last go first, as they are the slow ones and can do most harm
        if (const int cost = costs.at(size_t(index)))
            cores.push_back({Team(index, false, shares, claims.data(), done), cost, 0, 0});
    }
    long now = 0;
    stolen = 0;
    std::vector<int> runners;
    for (const int tasks : phases) now = run_phase(cores, tasks, now, runners);
    std::cout << now;
    for (const int runner : runners) std::cout << ' ' << runner;
    std::vector<int64_t> counted(costs.size());
    for (const Core& core : cores) counted[size_t(core.team.index)] = core.team.counted();
    return counted;
}

}  // namespace

int main() {
    std::unique_ptr<Shares> shares;
    std::vector<int> costs;
    std::vector<int64_t> counted;
    size_t count;
    for (std::string command; std::cin >> command >> count; std::cout << std::endl) {
        std::vector<int> numbers(count);
        for (int& number : numbers) std::cin >> number;
        if (command == "nodes") shares = std::make_unique<Shares>(numbers);
        if (command == "costs") costs = numbers;
        if (command == "job") counted = run_job(*shares, costs, numbers);
        if (command == "stolen") std::cout << stolen;
        if (command == "learn") {
            shares->learn(counted);
            for (int thread = 0; thread < shares->size; ++thread) std::cout << shares->speed(thread) << ' ';
        }
        for (int group = 0; command == "panels" && group < numbers.at(0); ++group) {
            const PanelGroup panels = shares->panels_of(group, numbers[0], numbers.at(1));
            std::cout << panels.first_panel << ' ' << panels.panel_stride << ' ';
        }
    }
}
