// Packs and checks matrices in the `lossless` encoding, the only one whose size depends on its values.
#pragma once

#include "machine.h"

namespace unstall {

// Packs whole rows of floats into panels at the start of `out`, and their exceptions from byte `exceptions_at` of it.
// Returns where those end. If that is past the end of `out`, they were not written, and the panels are useless.
size_t pack_lossless(Machine&, Span<const uint8_t> source, SourceKind, int columns, Span<uint8_t> out,
                     size_t exceptions_at);

// Whether the bytes hold all the panels of such a matrix, and every exception that those point to.
bool is_whole_lossless(Span<const uint8_t> bytes, int rows, int columns);

}  // namespace unstall
