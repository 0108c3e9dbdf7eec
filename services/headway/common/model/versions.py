"""Numbers that a developer raises when results change. tests/numerics fails until that is done."""

# Of a rank's arithmetic: the bits of its KV blocks, its tokens and their log-probabilities. Raising
# it parts new ranks from old ones, and leaves every stored prefix unused.
NUMERICS_VERSION = 1
