"""Sizes of steps, which both the code that forms or runs one and a worker's memory plan need."""

BUDGET_CEILING = 8192  # As far as a scheduler's own budget grows, in tokens.
MAX_STEP_TOKENS = 16_384  # As far as --max-step-tokens goes.
# With up to this many tokens for each expert, a step's time goes to reading weights.
FEW_TOKENS = 32
SEGMENT_ROWS = 2048  # A host's tokens beyond these go through the shared segment in several turns.
