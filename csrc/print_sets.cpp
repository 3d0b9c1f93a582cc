// Tells the build which instruction sets this processor runs, as a CMake list with the best first.
#include <cstdio>

#include "os.h"

int main() {
    for (const std::string& name : unstall::os::runnable_sets()) std::printf("%s;", name.c_str());
}
