#pragma once

#include "program.h"

namespace unstall {

// Reads one op, and checks that its operands' sizes agree. The program must have its buffers, stores and vectors.
Op read_op(Program& program, const std::vector<WeightDescription>& weights, const std::string& name,
           const Fields& fields);

}  // namespace unstall
