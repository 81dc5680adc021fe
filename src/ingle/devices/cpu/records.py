"""The int64 records through which a step's kernels learn what is in it."""

from typing import NamedTuple


class StepHeader(NamedTuple):
    """A step is this header and then a `FeedRecord` for each feed."""

    feeds: int
    logits: int  # 0 if only hidden states are wanted
    fresh: int  # the address of `fresh_pages` huge pages of the KV cache that this step is the first to use
    fresh_pages: int


class FeedRecord(NamedTuple):
    row: int  # its first row in the step
    tokens: int
    position: int  # of its first token
    outputs: int
    full_pages: int  # the address of its page table, for layers that see the whole context
    window_pages: int  # the same for sliding-window layers; pages behind the window are 0
    draft: int
    # The address of a list of recurrent states: the one to read (0 if there is none yet), and then the one to write
    # after each of the last `draft + 1` tokens. The first two may be the same.
    states: int
    adapters: int  # the address of a float32 scale for each LoRA adapter


# Kernels read fields by index.
STEP_FEEDS, STEP_LOGITS, STEP_FRESH, STEP_FRESH_PAGES = map(
    StepHeader._fields.index, ("feeds", "logits", "fresh", "fresh_pages")
)
FEED_ROW, FEED_TOKENS, FEED_POSITION, FEED_OUTPUTS, FEED_DRAFT = map(
    FeedRecord._fields.index, ("row", "tokens", "position", "outputs", "draft")
)
FEED_FULL_PAGES, FEED_WINDOW_PAGES, FEED_STATES, FEED_ADAPTERS = map(
    FeedRecord._fields.index, ("full_pages", "window_pages", "states", "adapters")
)
STEP_HEADER, FEED_FIELDS = len(StepHeader._fields), len(FeedRecord._fields)

# Only kernels write the records below.

# A batch says how many rows some buffers hold. Matrix products go over its segments, each a run of rows that meets
# one matrix of a stack: a plain batch has one, and a batch sorted by expert has one for each expert in use.
BATCH_ROWS, BATCH_SEGMENTS, BATCH_HEADER = range(3)
SEGMENT_MATRIX, SEGMENT_START, SEGMENT_ROWS, SEGMENT_FIELDS = range(4)

# An attention task is some rows of one feed against some spans of its context. It leaves a partial result for each
# row in the row's slot number TASK_PART.
TASK_FEED, TASK_ROW, TASK_TOKENS, TASK_FIRST_SPAN, TASK_LAST_SPAN, TASK_PART, TASK_FIELDS = range(7)

SPAN = 256  # tokens under one softmax. Spans start at fixed positions, so results do not depend on the tasks
TASK_MAX_TOKENS = 24
SPARE_SLOTS = 1024  # for giving each span of a short feed its own task
SLOT_TAIL = 16  # floats after a partial result's values: the greatest score, the sum of weights, and padding
