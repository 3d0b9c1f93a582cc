"""The sampling policy. Each back end does the arithmetic.

From one row of float32 logits, in this order:

1. Add the draw's bias, and set the tokens that its mask forbids to minus infinity. NaN counts as minus infinity.
2. Repetition penalty, once for each token seen in the sequence, prompt included: divide a positive score and
   multiply a negative one. Then subtract frequency_penalty x count, and presence_penalty if the count is not zero,
   counting only the tokens after the prompt.
3. At temperature 0, take the first largest score and stop.
4. Divide by the temperature. Apply top-k, top-p, min-p and typical-p in turn, each to the distribution that the
   one before left. Each keeps a token that ties with its last one, and always keeps one token.
5. Take the largest score + Gumbel noise. The noise is a hash of the draw's key and the token, so a result depends
   on the seed and the position, never on the batch:

       h = mix(mix(token ^ low 32 bits of key) + high 32 bits of key)        in 32-bit unsigned arithmetic
       noise = -log(-log(((h >> 9) + 0.5) / 2**23))
       mix(x): x ^= x >> 16; x *= 0x7FEB352D; x ^= x >> 15; x *= 0x846CA68B; x ^= x >> 16
"""

from unstall.core.frozen import frozen

NO_TOKEN = -1  # drawn when every score is minus infinity
_MASK = 2**64 - 1


@frozen
class Sampling:
    """Checked settings. Each default switches its stage off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1.0 or self.frequency_penalty != 0.0 or self.presence_penalty != 0.0


def derive_key(key: int, index: int) -> int:
    """An independent 64-bit key for each index (SplitMix64): from a seed by completion, then by position."""
    key = (key + (index + 1) * 0x9E3779B97F4A7C15) & _MASK
    key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    key = ((key ^ key >> 27) * 0x94D049BB133111EB) & _MASK
    return key ^ key >> 31
