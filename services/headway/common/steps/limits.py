"""Sizes that a scheduler, the layers and a memory plan must agree on."""

MAX_RANKS = 256  # Of a group.
BUDGET_CEILING = 8192  # As far as a scheduler's own budget grows, in tokens.
MAX_STEP_TOKENS = 16_384  # As far as --max-step-tokens goes.
# With up to this many tokens for each expert, a step's time goes to reading weights.
FEW_TOKENS = 32
SEGMENT_ROWS = 2048  # A host's tokens beyond these go through the shared segment in several turns.

# The state that a step starts from, the one after its last token, and the one before that token.
SLOTS_PER_REQUEST = 3
