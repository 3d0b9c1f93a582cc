// Linked into the extension by slow_thread.py, in front of two of the pool's functions. The pool's own threads then take
// SLOWDOWN times as long over each task, and with EQUAL_SHARES set it learns nothing of that.
#include <atomic>
#include <chrono>
#include <cstdlib>

#include "pool.h"

using namespace unstall;
using Clock = std::chrono::steady_clock;

#define CLAIM "_ZN7unstall4Team5claimEi"
#define LEARN "_ZN7unstall6Shares5learnERKSt6vectorIlSaIlEE"
int real_claim(Team*, int) asm("__real_" CLAIM);
int slow_claim(Team*, int) asm("__wrap_" CLAIM);
void real_learn(Shares*, const std::vector<int64_t>&) asm("__real_" LEARN);
void switched_learn(Shares*, const std::vector<int64_t>&) asm("__wrap_" LEARN);

static std::atomic<int> slowdown{1};

int slow_claim(Team* team, int turn) {
    if (team->leads) return real_claim(team, turn);
    thread_local Clock::time_point began;  // the task in hand, if any
    if (began != Clock::time_point()) {
        const Clock::time_point due = began + (Clock::now() - began) * slowdown.load();
        while (Clock::now() < due) continue;
    }
    const int task = real_claim(team, turn);
    began = task < 0 ? Clock::time_point() : Clock::now();
    return task;
}

void switched_learn(Shares* shares, const std::vector<int64_t>& finished) {
    if (const char* text = std::getenv("SLOWDOWN")) slowdown = std::atoi(text);
    if (!std::getenv("EQUAL_SHARES")) real_learn(shares, finished);
}
